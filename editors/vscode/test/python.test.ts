// CUDA in a C++ header and in a Python file's strings, and silence where there is none.
import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";
import * as path from "node:path";
import { test } from "node:test";
import { appears, ROOT, withWorkbench } from "./workbench";

const kernel = readFileSync(path.join(ROOT, "examples/transpose_tiled.cu"), "utf8");
const files = {
  "plain.py": "import torch\n",
  "plain.h": "#pragma once\n",
  "fill.h": "__global__ void fill(int* x) { *x = 1; }\n",
  "model.py": `from torch.utils.cpp_extension import load_inline\n\nsource = r"""\n${kernel}"""\nload_inline("m", "", source)\n`,
};

test("plain Python or C++ starts nothing, and a kernel in a string or a header gets its lens, hover and place in the list", async () => {
  await withWorkbench({ files }, async (code) => {
    await code.open("plain.py");
    await code.open("plain.h");
    // Showing the log needs the extension to be active.
    await code.command("kopt: Show Log");
    await code.page.locator(".output-view").waitFor();
    assert.ok(!(await appears(code.status("kopt"))), "the status bar names kopt");
    assert.ok(!existsSync(path.join(code.folder, "home")), "the server ran");

    await code.open("model.py");
    await code.lens("inferred launch").waitFor();
    await code.page.locator(".pane-header", { hasText: "CUDA Kernels" }).click();
    await code.page.getByRole("tree", { name: "CUDA Kernels" }).getByText("transpose_tiled", { exact: true }).waitFor();
    await code.hover("out[y * rows + x]", "bank-conflict");
    await code.screenshot("python");

    await code.page.getByRole("tree", { name: "CUDA Kernels" }).getByText("fill", { exact: true }).click();
    await code.line("void fill").waitFor();
    await code.page.locator(".editor-actions").getByRole("button", { name: "Show Assembly" }).click();
    await code.page.locator(".tab", { hasText: "fill SASS" }).waitFor();
  });
});
