// Several kernels and two files, with a model server that hangs, refuses or is slow, and a window that is reloaded.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { stream } from "./model";
import { until, withWorkbench } from "./workbench";

const TWICE = `__global__ void twice(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] * 2.0f;
}
`;
const files = {
  "kernels.cuh": `#pragma once\n\n${TWICE.replace("twice", "spare")}\n${TWICE}\n// The end\n`,
  "run.cu": '#include "kernels.cuh"\n\nvoid run(const float* x, float* y, int n) {\n    twice<<<(n + 255) / 256, 256>>>(x, y, n);\n}\n',
};
const reply = (code: string) => `METHOD: add\n\n\`\`\`cuda\n// kopt: launch <<<(n + 63) / 64, 64>>>\n${code}\`\`\``;
const BETTER = reply(TWICE.replace("x[i] * 2.0f", "x[i] + x[i]"));
const UNVERIFIED = reply(TWICE.replace("    if", "    if (n * n == 2) y[0] = 7;\n    if"));

test("status stays true and a result is kept, whatever the model and the window do", async (t) => {
  await withWorkbench({ files, settings: () => ({ "kopt.inputPrice": 10, "kopt.outputPrice": 50 }) }, async (code) => {
    const { page } = code;
    const cwd = `${code.folder}/kernels`;
    writeFileSync(`${cwd}/.env`, `OPENAI_BASE_URL=${code.model.url}\nOPENAI_MODEL=test\n`);
    execFileSync("sh", ["-c", "git init -q && git add -f .env"], { cwd });
    const lens = (kernel: string, title: string | RegExp) => code.lenses(kernel).filter({ hasText: title });
    const step = async (name: string, body: () => Promise<void>) => {
      await body();
      t.diagnostic(`ok: ${name}`);
    };

    await step("a broken signature is an error on its line, and a kernel with no launch gets one in a click", async () => {
      await code.open("kernels.cuh");
      await lens("twice", "inferred launch").waitFor();
      assert.deepEqual([await code.lenses("spare").first().innerText(), await code.lenses("twice").first().innerText()], ["Optimize", "Optimize"]);
      await code.line("void twice").click();
      for (const key of ["End", "ArrowLeft", "ArrowLeft", "Backspace"]) {
        await page.keyboard.press(key);
      }
      await code.editor.locator(".squiggly-error").waitFor();
      await page.keyboard.press("Control+z");
      await code.editor.locator(".squiggly-error").waitFor({ state: "detached" });
      await lens("spare", "Measure my program").click();
      await page.locator(".quick-input-widget", { hasText: "Your program: run" }).waitFor();
      await page.keyboard.press("Escape");
      await lens("spare", "Add annotation").click();
      await lens("spare", "annotated launch").waitFor();
    });

    await step("the repository's model is trusted in a click; it hangs, is shown as slow, and Cancel hangs up on it", async () => {
      await code.line("void twice").click();
      await code.command("kopt: Optimize with a Hint");
      await page.locator(".quick-input-widget", { hasText: "Optimize twice" }).locator("input").fill("Keep it scalar.");
      await page.keyboard.press("Enter");
      const trust = code.notification("came with the repository").getByRole("button", { name: "Trust" });
      await trust.waitFor();
      assert.equal(code.model.waiting.length, 0, "source was sent before the user allowed it");
      await trust.click();
      const prompt = await code.prompt();
      const hungUp = once(prompt.response, "close");
      assert.match(prompt.text, /Keep it scalar/);
      await lens("twice", /\(\d+ s\)/).waitFor();
      await code.panel.locator("#status", { hasText: /Optimizing.*\(\d+ s\)/ }).waitFor();
      await code.status("Optimizing twice").first().waitFor();
      await lens("spare", /^Optimize$/).waitFor();
      await code.screenshot("hanging");
      await lens("twice", "Cancel optimizing").click();
      await hungUp;
      await lens("twice", "Search cancelled").waitFor();
      await code.status("Optimizing").first().waitFor({ state: "detached" });
    });

    await step("a refused key gives a button that asks for one", async () => {
      await lens("twice", /^Optimize$/).click();
      (await code.prompt()).response.writeHead(401).end('{"error": {"message": "Bad key."}}');
      const message = code.notification("Bad key");
      await message.getByRole("button", { name: "Set API Key" }).waitFor();
      assert.doesNotMatch(await message.innerText(), /_API_KEY|kopt resume/);
      await code.screenshot("refused");
      await message.getByRole("button", { name: "Set API Key" }).click();
      await code.choice("Anthropic").waitFor();
      await page.keyboard.press("Escape");
    });

    await step("a result that arrives while the user types takes no key", async () => {
      await lens("twice", /^Optimize$/).click();
      stream(await code.prompt(), UNVERIFIED);
      const repair = await code.prompt();
      await code.panel.locator("#search", { hasText: /4,200 tokens in.*cost 0\.0465/ }).locator(".steps li").first().waitFor();
      await code.inEveryLook("agent");
      await code.typeAfter("The end", " of it");
      stream(repair, BETTER);
      let typed = 0;
      await until("the result", async () => {
        await page.keyboard.type(".");
        typed++;
        return code.notification("Passed:").isVisible();
      });
      await page.keyboard.type("!");
      await page.keyboard.press("Control+s");
      await until("every key in the file", () => code.read("kernels.cuh").includes(`of it${".".repeat(typed)}!`));
      await code.panel.locator(".unreached mark", { hasText: "n * n == 2" }).waitFor();
      await code.status("1 to review").waitFor();
      await code.panel.locator(".steps:not([open])").waitFor();
    });

    await step("the result outlives its tab and a reload, and shows both files before Apply", async () => {
      await code.command("View: Close All Editors");
      await page.reload();
      await code.open("kernels.cuh");
      await lens("twice", "Review").click();
      for (const text of ["x[i] + x[i]", "/ 64, 64"]) {
        await page.locator(".multiDiffEditor .view-line", { hasText: text }).first().waitFor();
      }
      await code.panel.locator(".result", { hasText: "kernels.cuh and run.cu" }).waitFor();
      await code.screenshot("two-files");
      await code.button("Apply").click();
      await code.status("to review").waitFor({ state: "detached" });
      await page.locator(".tab.dirty", { hasText: "run.cu" }).waitFor();
      await code.notification("also changed the launch in run.cu").getByRole("button", { name: "Save All" }).click();
      await until("both files", () => code.read("run.cu").includes("/ 64, 64") && code.read("kernels.cuh").includes("x[i] + x[i]"));
      assert.match(code.read("kernels.cuh"), /void spare[^}]*2\.0f/);
    });

    await step("one undo takes it out of both files", async () => {
      await code.open("kernels.cuh");
      await code.line("x[i] + x[i]").click();
      await page.keyboard.press("Control+z");
      await page.locator(".tab.dirty", { hasText: "run.cu" }).waitFor();
      await lens("twice", "Review").waitFor();
    });
  });
});
