// What a measured kernel looks like, from the export of a real GPU run that tests/recordings/transpose-export.sh makes.
import { cpSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import * as path from "node:path";
import { test } from "node:test";
import { ROOT, until, withWorkbench } from "./workbench";

const EXPORT = path.join(ROOT, "tests/recordings/transpose-export");
const files = { "transpose.cu": readFileSync(path.join(ROOT, "examples/transpose.cu"), "utf8") };

/** A copy whose run is about this workspace's file. */
function exportFor(folder: string): string {
  const copy = path.join(folder, "export");
  cpSync(EXPORT, copy, { recursive: true });
  for (const name of readdirSync(copy, { recursive: true, encoding: "utf8" }).filter((each) => each.endsWith(".json"))) {
    writeFileSync(path.join(copy, name), readFileSync(path.join(copy, name), "utf8").replaceAll("/home/user", folder));
  }
  return copy;
}

test("latency, bottleneck, hot lines, stalls, history and why a result is faster, in every look; restoring a version", async () => {
  await withWorkbench({ files }, async (code) => {
    code.kopt("import", exportFor(code.folder));
    await code.open("transpose.cu");
    await code.command("View: Toggle Primary Side Bar Visibility");
    // A lens that is being replaced has no text.
    const before = await until("the latency", () => code.lens(/^[\d.]+ [µm]s · .*-bound · \d+% of limit/).innerText());
    await code.line("% of time").waitFor();
    await code.hover("transpose", "× faster");
    await code.screenshot("measured-hover");
    await code.hover("rows + row", "Evidence");
    await code.screenshot("measured-finding");

    await code.page.setViewportSize({ width: 1720, height: 860 });
    await code.command("kopt: Show History and Plots");
    await code.panel.locator(".history .chart").waitFor();
    await code.panel.locator("#roofline").waitFor();
    await code.panel.locator(".why", { hasText: "measured by Nsight Compute" }).locator(".gone").first().waitFor();
    await code.panel.locator(".why tr", { hasText: /Sectors a global store\s*32\.0\s*4\.0/ }).waitFor();
    await code.command("kopt: Show Assembly");
    await code.page.locator(".tab", { hasText: "transpose SASS" }).click();
    await code.command("View: Move Editor into Left Group");
    await code.command("View: Move Editor into Group Below");
    await code.line("rows + row").click({ position: { x: 2, y: 8 } });
    // Room for the whole lens.
    const source = await until("the source's place", () => code.editor.boundingBox());
    await code.page.mouse.move(source.x + source.width + 1, source.y + 100);
    await code.page.mouse.down();
    await code.page.mouse.move(source.x + 1020, source.y + 100);
    await code.page.mouse.up();
    await code.page.locator('.monaco-editor[data-uri^="kopt-asm"] .view-line', { hasText: /\d%\s+STG.*\/\/\s\w+/ }).waitFor();
    await code.page.mouse.move(0, 0);
    await code.page.locator(".monaco-hover:visible").waitFor({ state: "detached" });
    // The README's picture, docs/images/editor.png.
    await code.screenshot("editor", code.page.locator(".part.editor"));
    await code.inEveryLook("measured");

    await code.command("kopt: Restore an Earlier Version");
    await code.choice("by the tuner").click();
    await code.page.locator(".tab.dirty").waitFor();
    await code.lens(before).waitFor({ state: "detached" });
    await code.lens(/^[\d.]+ [µm]s · /).waitFor();
  });
});
