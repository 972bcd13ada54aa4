// Real VS Code for one test: code-server with the packaged extension, in Chromium, on a workspace of its own.
import { ChildProcess, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, existsSync, mkdirSync, mkdtempSync, readFileSync, realpathSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import * as path from "node:path";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import { chromium, FrameLocator, Locator, Page } from "playwright-core";
import { Model, Prompt } from "./model";

export const ROOT = path.resolve("../..");
const TOOLS = path.join(ROOT, ".tools");
const CODE_SERVER = path.join(TOOLS, "editors/share/code-server/out/node/entry.js");
const NODE = path.join(TOOLS, "editors/bin/node");
const EXTENSIONS = path.join(TOOLS, "extensions");
const VSIX = path.resolve("kopt.vsix");
const PATIENCE_MS = Number(process.env.KOPT_TEST_PATIENCE ?? 180) * 1000;

const SETTINGS = {
  "workbench.colorTheme": "Default Dark Modern",
  "workbench.startupEditor": "none",
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "workbench.welcomePage.walkthroughs.openOnInstall": false,
  "extensions.ignoreRecommendations": true,
  "editor.minimap.enabled": false,
  // With no GPU, Chromium draws each frame on the CPU.
  "editor.cursorBlinking": "solid",
  "workbench.reduceMotion": "on",
  "git.enabled": false,
  "remote.autoForwardPorts": false,
  "files.autoSave": "off",
  "security.workspace.trust.startupPrompt": "never",
  "kopt.device": "cpu",
  "kopt.serverPath": path.join(ROOT, ".venv/bin/kopt-lsp"),
};

/** Spinners and progress bars ignore `workbench.reduceMotion`. */
const NO_ANIMATION = `{
  const sheet = new CSSStyleSheet();
  sheet.replaceSync("*, ::before { animation: none !important }");
  document.adoptedStyleSheets = [sheet];
}`;

export interface Setup {
  files: Record<string, string>;
  settings?: (modelUrl: string) => Record<string, unknown>;
  env?: Record<string, string>;
  untrusted?: boolean;
}

/** Polls. `attempt` may act as well as look, for what VS Code does not redo by itself, such as a hover. */
export async function until<T>(what: string, attempt: () => Promise<T> | T, patience = PATIENCE_MS) {
  const deadline = Date.now() + patience;
  while (Date.now() < deadline) {
    const value = await attempt();
    if (value) {
      return value;
    }
    await setTimeout(100);
  }
  throw new Error(`Gave up waiting for ${what}.`);
}

export function appears(locator: Locator, timeout = 3000): Promise<boolean> {
  return locator.waitFor({ timeout }).then(
    () => true,
    () => false,
  );
}

export class Workbench {
  constructor(
    readonly page: Page,
    readonly folder: string,
    readonly model: Model,
  ) {}

  get editor(): Locator {
    return this.page.locator('.monaco-editor[data-uri^="vscode-remote"]:is([data-uri$=".cu"], [data-uri$=".cuh"], [data-uri$=".h"], [data-uri$=".py"])').first();
  }

  get panel(): FrameLocator {
    return this.page.frameLocator("iframe.webview.ready").frameLocator("#active-frame");
  }

  lens(title: string | RegExp): Locator {
    return this.editor.locator(".codelens-decoration a", { hasText: title }).first();
  }

  /** The lenses just above a kernel. The page holds them in the order in which they were made. */
  lenses(kernel: string): Locator {
    return this.editor.locator(`.codelens-decoration:above(.view-line:has-text("void ${kernel}"), 10)`).locator("a");
  }

  /** Apply or Discard, above a result's diff. */
  button(name: string): Locator {
    return this.page.locator(".editor-actions .action-label", { hasText: name });
  }

  async typeAfter(line: string, text: string): Promise<void> {
    await this.line(line).click({ position: { x: 2, y: 8 } });
    await this.page.keyboard.press("End");
    await this.page.keyboard.insertText(text);
    await this.line(text.trim()).waitFor();
  }

  line(text: string): Locator {
    return this.editor.locator(".view-line", { hasText: text }).first();
  }

  status(text: string): Locator {
    return this.page.locator(".statusbar-item", { hasText: text });
  }

  notification(text: string | RegExp): Locator {
    return this.page.locator(".notification-list-item", { hasText: text });
  }

  async open(name: string): Promise<void> {
    await this.page.locator(".explorer-folders-view").getByRole("treeitem", { name, exact: true }).dblclick();
    await this.page.locator(".tab.active", { hasText: name }).waitFor();
    await this.editor.locator(".view-line").first().waitFor();
  }

  async command(title: string): Promise<void> {
    await until(`the command ${title}`, async () => {
      await this.page.keyboard.press("Escape");
      await this.page.keyboard.press("F1");
      const input = this.page.locator(".quick-input-box input");
      return (await appears(input)) && input.fill(`>${title}`).then(() => appears(this.choice(title)));
    });
    await this.choice(title).click();
  }

  choice(text: string): Locator {
    return this.page.locator(".quick-input-list .monaco-list-row", { hasText: text }).first();
  }

  async hover(word: string, expected: string): Promise<void> {
    await until(`a hover that says ${expected}`, async () => {
      await this.page.mouse.move(0, 0);
      await this.editor.locator(".view-line").getByText(word).first().hover();
      return appears(this.page.locator(".monaco-hover:visible", { hasText: expected }).first());
    });
  }

  prompt(): Promise<Prompt> {
    return until("a prompt", () => this.model.waiting.shift());
  }

  read(name: string): string {
    return readFileSync(path.join(this.folder, "kernels", name), "utf8");
  }

  kopt(...args: string[]): string {
    return kopt(this.folder, ...args);
  }

  /** A view in both themes and in a narrow window, where no part of the panel may be wider than the panel. */
  async inEveryLook(name: string): Promise<void> {
    const wide = this.page.viewportSize();
    const toggle = async (theme: string) => {
      await this.command("Preferences: Toggle between Light/Dark Themes");
      await this.page.locator(`.monaco-workbench.${theme}`).waitFor();
      await this.page.mouse.move(0, 0);
    };
    await this.screenshot(`${name}-dark`);
    await toggle("vs");
    await this.panel.locator("body.vscode-light").waitFor();
    await this.screenshot(`${name}-light`);
    await this.page.setViewportSize({ width: 960, height: 860 });
    await toggle("vs-dark");
    await this.panel.locator("body.vscode-dark").waitFor();
    await this.screenshot(`${name}-narrow`);
    const fit = (parts: { scrollWidth: number; clientWidth: number }[]) =>
      parts.length > 0 && parts.every((part) => part.scrollWidth <= part.clientWidth);
    // A running search redraws the panel, which replaces its frame.
    await until(`${name} to fit a narrow window`, () => this.panel.locator("html, .result, .why").evaluateAll(fit).catch(() => false));
    await this.page.setViewportSize(wide ?? { width: 1440, height: 860 });
  }

  async screenshot(name: string, part: Page | Locator = this.page): Promise<void> {
    await part.screenshot({ path: path.join(TOOLS, "screenshots", `${name}.png`), animations: "disabled" });
  }
}

function kopt(folder: string, ...args: string[]): string {
  const env = { ...process.env, KOPT_HOME: path.join(folder, "home") };
  return execFileSync(path.join(ROOT, ".venv/bin/kopt"), args, { env, encoding: "utf8" });
}

function write(file: string, text: string): void {
  mkdirSync(path.dirname(file), { recursive: true });
  writeFileSync(file, text);
}

/** The tests run one at a time, and share the extensions of each build. */
function installOnce(install: () => void): void {
  const stamp = path.join(EXTENSIONS, ".installed");
  if (!existsSync(stamp) || statSync(stamp).mtimeMs < statSync(VSIX).mtimeMs) {
    rmSync(EXTENSIONS, { recursive: true, force: true });
    cpSync("test/model", path.join(EXTENSIONS, "kopt.test-model-0.0.0"), { recursive: true });
    install();
    write(stamp, "");
  }
}

function startCodeServer(folder: string, setup: Setup, modelUrl: string): ChildProcess {
  const inherited = Object.entries(process.env).filter(([name]) => !/^(OPENAI|ANTHROPIC|LLM|VSCODE)_/.test(name));
  const env = {
    ...Object.fromEntries(inherited),
    ...{ XDG_CONFIG_HOME: folder, XDG_DATA_HOME: folder, EXTENSIONS_GALLERY: "{}", TEST_MODEL_URL: modelUrl },
    ...{ KOPT_HOME: path.join(folder, "home"), KOPT_IDLE_SECONDS: "60", MAX_ITERATIONS: "1", HP_CANDIDATE_COUNT: "1" },
    ...setup.env,
    // The Python that made the project's environment, without that environment's server.
    PATH: `${path.dirname(realpathSync(path.join(ROOT, ".venv/bin/python")))}:/usr/local/bin:/usr/bin:/bin`,
  };
  const settings = { ...SETTINGS, ...setup.settings?.(modelUrl) };
  write(path.join(folder, "data/User/settings.json"), JSON.stringify(settings));
  const machine = Object.entries(settings).filter(([name]) => name.startsWith("kopt."));
  write(path.join(folder, "data/Machine/settings.json"), JSON.stringify(Object.fromEntries(machine)));
  const common = [CODE_SERVER, "--user-data-dir", `${folder}/data`, "--extensions-dir", EXTENSIONS];
  installOnce(() => execFileSync(NODE, [...common, "--install-extension", VSIX], { env }));
  const flags = ["--auth", "none", "--bind-addr", "127.0.0.1:0", "--disable-telemetry", "--disable-update-check"];
  flags.push(...(setup.untrusted ? [] : ["--disable-workspace-trust"]));
  return spawn(NODE, [...common, ...flags], { env, detached: true, stdio: ["ignore", "pipe", "ignore"] });
}

async function addressOf(server: ChildProcess): Promise<string> {
  for await (const line of server.stdout ? createInterface(server.stdout) : []) {
    const address = /listening on (http:\S+)/.exec(line)?.[1];
    if (address) {
      server.stdout?.resume();
      return address;
    }
  }
  throw new Error("code-server did not start. Run editors/install-test-tools.sh.");
}

export async function withWorkbench(setup: Setup, body: (code: Workbench) => Promise<void>): Promise<void> {
  const folder = mkdtempSync(path.join(tmpdir(), "kopt-code-"));
  for (const [name, text] of Object.entries(setup.files)) {
    write(path.join(folder, "kernels", name), text);
  }
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
    args: ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"],
  });
  const page = await browser.newPage({ viewport: { width: 1440, height: 860 }, locale: "en-US" });
  const code = new Workbench(page, folder, new Model());
  let server: ChildProcess | undefined;
  try {
    page.setDefaultTimeout(PATIENCE_MS);
    await page.addInitScript(NO_ANIMATION);
    server = startCodeServer(folder, setup, await code.model.listen());
    await page.goto(`${await addressOf(server)}?folder=${folder}/kernels`);
    await body(code);
  } catch (error) {
    await code.screenshot(`failed-${path.basename(folder)}`);
    throw error;
  } finally {
    await browser.close();
    code.model.close();
    if (server?.pid && server.exitCode === null) {
      process.kill(-server.pid, "SIGKILL");
      await once(server, "exit");
    }
    kopt(folder, "daemon", "stop");
    rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
  }
}
