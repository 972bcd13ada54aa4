// What the MCP server is started with. VS Code starts it only for a chat, so a stand-in plays the editor.
import assert from "node:assert/strict";
import Module from "node:module";
import { test } from "node:test";

const SERVER = "http://127.0.0.1:1/v1";
const DEFAULTS = { device: "", scheduler: "", flags: [], llm: "", model: "", baseUrl: "", effort: "", maxOutputTokens: 0, maxSeconds: 0 };
let user: { llm?: string } = {};
let workspace = {};

const editor = {
  EventEmitter: class {
    event = undefined;
  },
  McpStdioServerDefinition: class {
    constructor(
      readonly label: string,
      readonly command: string,
      readonly args: string[],
      readonly env = {},
    ) {}
  },
  workspace: {
    getConfiguration: () => ({
      get: () => ({ ...DEFAULTS, ...user, ...workspace }),
      inspect: () => ({ globalValue: user.llm }),
    }),
  },
};

const loader = Module as unknown as { _load: (name: string, ...rest: unknown[]) => unknown };
const load = loader._load;
loader._load = (name, ...rest) => (name === "vscode" ? editor : name.startsWith("vscode-") ? {} : load(name, ...rest));

async function started(own: object, repositorys: object = {}) {
  [user, workspace] = [own, repositorys];
  const { Launcher } = await import("../src/launcher.js");
  const secrets = { get: (name: string) => Promise.resolve(name === "OPENAI_API_KEY" ? "made-up" : undefined) };
  const launcher = new Launcher(...([{ secrets }] as unknown as ConstructorParameters<typeof Launcher>));
  Object.assign(launcher, { server: process.execPath });
  const [stored] = launcher.provideMcpServerDefinitions();
  assert.ok(stored);
  return { launcher, stored };
}

test("the MCP server gets the editor's provider, server and device, and its key only as it starts", async () => {
  const { launcher, stored } = await started({ llm: "openai", baseUrl: SERVER, device: "cpu" });
  const chosen = { LLM_PROVIDER: "openai", OPENAI_BASE_URL: SERVER, GPU_IDS: "cpu" };
  assert.deepEqual(stored.env, chosen);
  assert.deepEqual((await launcher.resolveMcpServerDefinition(stored)).env, { ...chosen, OPENAI_API_KEY: "made-up" });
});

test("the MCP server asks no model where the editor's settings allow none", async () => {
  for (const [own, repositorys] of [
    ["none", "openai"],
    ["openai", "none"],
    ["editor", "editor"],
  ]) {
    assert.deepEqual((await started({ llm: own }, { llm: repositorys })).stored.env, { LLM_PROVIDER: "none" });
  }
});
