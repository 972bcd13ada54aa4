// The main job in real VS Code, on the CPU device, with the editor's own language model.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import * as path from "node:path";
import { test } from "node:test";
import { ROOT, until, withWorkbench, Workbench } from "./workbench";

const read = (file: string) => readFileSync(path.join(ROOT, file), "utf8");
const TRANSPOSE = read("examples/transpose.cu");
const REASONING = "A shared tile makes both the load and the store coalesced.";
const MARKUP = '<img src="x"> <a href="command:kopt.restart">and</a> [so](command:kopt.restart)';
const REPLY = `METHOD: stage through a padded tile\n\n${REASONING} ${MARKUP}\n\n\`\`\`cuda\n${read("tests/candidates/transpose.tiled.cu")}\`\`\``;
const ORIGINAL_LINE = "out[col * rows + row]";

const diff = (code: Workbench) => code.page.locator(".monaco-diff-editor");

async function startSearch(code: Workbench) {
  await code.lens(/^Optimize$/).click();
  const prompt = await code.prompt();
  assert.match(prompt.text, /__global__ void transpose/);
  return prompt.response;
}

async function openDiff(code: Workbench) {
  await code.notification("Passed:").getByRole("button", { name: "Review" }).click();
  await diff(code).locator(".view-line", { hasText: "__shared__" }).first().waitFor();
}

test("open, hover, optimize, review, apply and undo; cancel, type, and lose the daemon", async (t) => {
  await withWorkbench({ files: { "transpose.cu": TRANSPOSE, "softmax.cu": read("examples/softmax.cu") } }, async (code) => {
    const { page } = code;
    // Each step starts where the last one ended, so the first failure ends the test.
    const step = async (name: string, body: () => Promise<void>) => {
      await body();
      t.diagnostic(`ok: ${name}`);
    };

    await step("opening shows a lens, a diagnostic, the device and the workspace's kernels", async () => {
      await code.open("transpose.cu");
      await code.lens(/not timed · \d+ registers · inferred launch/).waitFor();
      await code.editor.locator(".squiggly-warning").first().waitFor();
      await code.status("no GPU").waitFor();
      await page.locator(".pane-header", { hasText: "CUDA Kernels" }).click();
      await page.getByRole("tree", { name: "CUDA Kernels" }).getByText("softmax", { exact: true }).waitFor();
      await code.hover("transpose", "No timings yet");
      await code.screenshot("hover-kernel");
      await code.line(ORIGINAL_LINE).click();
      await code.command("Show or Focus Hover");
      await page.locator(".monaco-hover:visible", { hasText: "Fix:" }).first().waitFor();
      await code.screenshot("hover-finding");
      assert.equal(code.model.waiting.length, 0, "source was sent before the user asked");
    });

    await step("the code action ends in a diff, with the checks and the reasoning as text", async () => {
      await code.command("Refactor...");
      await page.locator(".action-widget", { hasText: "Optimize this kernel" }).waitFor();
      await page.keyboard.press("Enter");
      const { response } = await code.prompt();
      await code.status("Optimizing transpose").first().waitFor();
      await code.panel.locator("#search").waitFor();
      await code.panel.locator(".result", { hasText: "Best so far" }).waitFor();
      await code.screenshot("searching");
      response.end(REPLY);
      await openDiff(code);
      await code.panel.locator(".result blockquote", { hasText: `${REASONING} ${MARKUP}` }).waitFor();
      await code.panel.locator(".trust .passed").first().waitFor();
      await code.panel.locator(".trust summary", { hasText: /Verified at \d+ shapes/ }).waitFor();
      await code.panel.locator(".why .gone", { hasText: "store" }).waitFor();
      assert.equal(await code.panel.locator("a, img").count(), 0);
      await code.inEveryLook("diff");
    });

    await step("Apply changes the buffer and not the file, and one undo takes it back", async () => {
      await code.button("Apply").click();
      await diff(code).waitFor({ state: "hidden" });
      await code.line("__shared__").waitFor();
      await code.editor.locator(".squiggly-warning").first().waitFor({ state: "detached" });
      await code.lens(/^Optimize$/).waitFor();
      await code.screenshot("applied");
      assert.equal(code.read("transpose.cu"), TRANSPOSE);
      await code.line("__shared__").click();
      await page.keyboard.press("Control+z");
      await code.line(ORIGINAL_LINE).waitFor();
      await page.locator(".tab.dirty").waitFor({ state: "detached" });
    });

    await step("Cancel stops a search", async () => {
      await startSearch(code);
      await code.lens("Cancel optimizing").click();
      await code.lens(/^Optimize$/).waitFor();
      await code.panel.getByText("Search cancelled").waitFor();
      await until("the run to end", () => code.kopt("list", "--json").includes('"cancelled"'));
    });

    await step("a result is held while the kernel differs, and Discard drops it", async () => {
      const response = await startSearch(code);
      await code.typeAfter("int row =", " row += 0;");
      await code.editor.locator(".view-line", { hasText: "row += 0" }).waitFor();
      response.end(REPLY);
      await code.notification("is held").waitFor();
      await code.lens(/^Optimize$/).waitFor();
      await code.screenshot("held");
      await code.command("Revert File");
      await page.locator(".tab.dirty").waitFor({ state: "detached" });
      await code.lens("Review").click();
      await code.button("Discard").click();
      await diff(code).waitFor({ state: "hidden" });
      await code.line(ORIGINAL_LINE).waitFor();
      await code.lens("Review").waitFor({ state: "detached" });
    });

    await step("a daemon that dies gives one message", async () => {
      await startSearch(code);
      process.kill((JSON.parse(code.kopt("daemon", "status", "--json")) as { pid: number }).pid, "SIGKILL");
      await code.notification("daemon stopped").getByRole("button", { name: "Resume" }).waitFor();
      await code.panel.getByText("Search interrupted").waitFor();
      await code.status("Optimizing").waitFor({ state: "detached" });
      await code.lens(/^Optimize$/).waitFor();
      await code.screenshot("daemon-died");
    });

    await step("Resume continues it, and what was typed elsewhere meanwhile is kept", async () => {
      await code.lens("Resume").click();
      const { response } = await code.prompt();
      await code.typeAfter("#include", " // typed meanwhile");
      response.end(REPLY);
      await openDiff(code);
      await code.button("Apply").click();
      await diff(code).waitFor({ state: "hidden" });
      await code.line("__shared__").waitFor();
      await code.line("typed meanwhile").waitFor();
    });
  });
});
