// The first run, workspace trust and keys.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import * as path from "node:path";
import { test } from "node:test";
import { ROOT, withWorkbench } from "./workbench";

const files = { "transpose.cu": readFileSync(path.join(ROOT, "examples/transpose.cu"), "utf8") };
const INSTALL_MS = 900_000;

test("with no server, the bundled wheel is installed on request, and its command optimizes", async () => {
  // Python then compiles only the modules that it imports.
  const env = { PIP_COMPILE: "0" };
  await withWorkbench({ files, env, settings: () => ({ "kopt.serverPath": "" }) }, async (code) => {
    await code.open("transpose.cu");
    await code.notification("kopt needs its server").waitFor();
    await code.screenshot("first-run");
    await code.page.getByRole("button", { name: "Install", exact: true }).click();
    await code.notification("Installing").waitFor();
    await code.notification("Installing").waitFor({ state: "detached", timeout: INSTALL_MS });
    await code.lens("inferred launch").waitFor();
    await code.lens("History").click();
    await code.panel.getByText("No timings yet").waitFor();
    await code.command("Welcome: Open Walkthrough");
    await code.choice("Get started with kopt").click();
    await code.page.getByText("Optimize a kernel").waitFor();
    await code.screenshot("walkthrough");
    // The one clean install that CI makes, so the wheel is tried here.
    const script = '"$0" data/User/globalStorage/*/server/*';
    execFileSync("sh", ["-c", script, path.join(ROOT, ".ci/try-install")], { cwd: code.folder, stdio: "inherit" });
  });
});

test("nothing runs until the workspace is trusted; a stored key reaches the model's server", async () => {
  const settings = (modelUrl: string) => ({ "kopt.baseUrl": modelUrl, "kopt.model": "test" });
  await withWorkbench({ files, settings, untrusted: true }, async (code) => {
    await code.open("transpose.cu");
    await code.status("kopt is off").waitFor();
    await code.screenshot("untrusted");
    assert.ok(!existsSync(path.join(code.folder, "home")), "the server ran");
    await code.status("kopt is off").click();
    await code.page.getByRole("button", { name: /^Trust(,|$)/ }).first().click();
    await code.status("no GPU").waitFor();
    await code.page.locator(".monaco-modal-editor-block").getByRole("button", { name: /^Close/ }).first().click();

    await code.command("kopt: Set API Key");
    await code.choice("OpenAI").click();
    await code.page.locator(".quick-input-box input[type=password]").fill("key-from-the-test");
    await code.page.keyboard.press("Enter");
    await code.notification("key is stored").waitFor();
    await code.lens(/^Optimize$/).click();
    assert.equal((await code.prompt()).authorization, "Bearer key-from-the-test");

    await code.command("MCP: List Servers");
    await code.choice("kopt").waitFor();
  });
});
