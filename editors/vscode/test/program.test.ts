// The program's view, on a program that stands in for one with a GPU.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import * as path from "node:path";
import { test } from "node:test";
import { ROOT, withWorkbench } from "./workbench";

test("the program is asked for once, ranked, optimized, and patched in one edit, across a reload", async (t) => {
  const made = mkdtempSync(path.join(tmpdir(), "kopt-program-"));
  t.after(() => rmSync(made, { recursive: true }));
  const python = path.join(ROOT, ".venv/bin/python");
  const printed = execFileSync(python, ["-m", "tests.program.made", `${made}/app`], { cwd: ROOT, encoding: "utf8" });
  const env = JSON.parse(printed) as Record<string, string>;
  const read = (name: string) => readFileSync(path.join(made, "app", name), "utf8");
  const files = { "app.py": read("app.py"), "kernels.cu": read("kernels.cu"), "kopt.toml": 'flags = "-DFACTOR=2.0f"' };

  await withWorkbench({ files, env }, async (code) => {
    const { page } = code;
    const view = page.locator(".pane", { has: page.locator(".pane-header", { hasText: "CUDA Program" }) });
    const row = (text: string | RegExp) => view.getByRole("treeitem").filter({ hasText: text });
    await code.open("kernels.cu");
    await view.locator(".pane-header").click();
    await view.getByRole("button", { name: "Measure My Program" }).last().click();
    for (const [name, answer] of Object.entries({ run: "python3 app.py", build: "cp kernel.cu app.built", check: "" })) {
      await page.locator(".quick-input-widget", { hasText: `Your program: ${name}` }).locator("input").fill(answer);
      await page.keyboard.press("Enter");
    }
    await code.notification("cannot stat").getByRole("button", { name: "Edit Commands" }).click();
    await page.locator(".tab.active", { hasText: "kopt.toml" }).waitFor();
    await page.locator(".view-line", { hasText: "kernel.cu" }).click();
    for (const key of ["End", ...Array<string>('.cu app.built"'.length).fill("ArrowLeft"), "s"]) {
      await page.keyboard.press(key);
    }
    await code.open("kernels.cu");
    await code.command("kopt: Measure My Program");
    await row(/gemm.*10%/).waitFor();
    await code.lenses("scale").filter({ hasText: "60% of GPU time" }).waitFor();
    assert.match(code.read("kopt.toml"), /^flags.*\n\[program\]\nrun = "python3 app.py"\nbuild = .*\n$/);

    await code.notification("scale takes 60%").getByRole("button", { name: "Optimize My Program" }).click();
    await code.status("Optimizing the program").first().waitFor();
    await code.panel.locator(".steps li", { hasText: "scale" }).first().waitFor();
    await row(/scale.*4.00× faster/).waitFor();
    await code.status("1 to review").waitFor();

    await page.reload();
    await row("Review: 1.82× faster").click();
    await page.locator(".monaco-diff-editor .view-line", { hasText: "takes 150" }).first().waitFor();
    await code.panel.locator(".trust .passed", { hasText: "the patched program" }).waitFor();
    await code.panel.locator(".result", { hasText: "4.00× faster in the program" }).waitFor();
    await code.panel.locator(".why", { hasText: "scale: What it changes" }).getByText("Registers a thread").waitFor();
    await code.panel.locator(".trust", { hasText: "scale: Why it can be trusted" }).getByText(/Verified at \d+ shapes/).waitFor();
    await code.inEveryLook("program");
    await code.button("Apply").click();
    await code.status("to review").waitFor({ state: "detached" });
    await code.line("takes 150").click();
    assert.equal(code.read("kernels.cu"), files["kernels.cu"]);
    await page.keyboard.press("Control+z");
    await code.line("takes 600").waitFor();
    await row("Review: 1.82× faster").waitFor();
    await view.getByText("Applied").waitFor({ state: "detached" });
  });
});
