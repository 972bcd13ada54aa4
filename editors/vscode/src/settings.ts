// The editor's settings, for the language server and for the MCP server.
import * as vscode from "vscode";
import { variable, VENDORS } from "./vendors";

export interface Settings {
  device: string;
  scheduler: string;
  flags: string[];
  llm: string;
  model: string;
  baseUrl: string;
  effort: string;
  maxOutputTokens: number;
  maxSeconds: number;
  inputPrice: number;
  outputPrice: number;
}

/** All under `kopt`, so that the server can name a misspelt one. */
export function settings(): Settings {
  const all = vscode.workspace.getConfiguration().get<Settings>("kopt") as Settings;
  // A cloned repository's settings may keep the code here, but may not choose who gets it.
  const own = vscode.workspace.getConfiguration("kopt").inspect<string>("llm")?.globalValue ?? "";
  return { ...all, llm: /^(none$|replay:)/.test(all.llm) ? all.llm : own };
}

/** As `kopt_lsp/requests.py` reads them. The editor's own model cannot answer an MCP server, so the tuner runs. */
export function settingsAsEnvironment(given: Settings): Record<string, string> {
  const { device, scheduler, flags, llm, model, baseUrl, effort, maxOutputTokens, maxSeconds, inputPrice, outputPrice } = given;
  // With no vendor named, an address means a compatible server, whichever keys happen to be set.
  const vendor = VENDORS.find(({ name }) => name === (llm.trim().toLowerCase() || "openai"));
  const variables = {
    GPU_IDS: device,
    KOPT_SCHEDULER: scheduler,
    KOPT_FLAGS: flags.map((flag) => `'${flag.replaceAll("'", "'\\''")}'`).join(" "),
    LLM_PROVIDER: llm === "editor" ? "none" : llm,
    KOPT_EFFORT: effort,
    KOPT_MAX_OUTPUT_TOKENS: maxOutputTokens ? `${maxOutputTokens}` : "",
    KOPT_MAX_SECONDS: maxSeconds ? `${maxSeconds}` : "",
    KOPT_INPUT_PRICE: inputPrice ? `${inputPrice}` : "",
    KOPT_OUTPUT_PRICE: outputPrice ? `${outputPrice}` : "",
    ...Object.fromEntries(VENDORS.map(({ name }) => [variable(name, "MODEL"), model])),
    ...(vendor && { [variable(vendor.name, "BASE_URL")]: baseUrl }),
  };
  return Object.fromEntries(Object.entries(variables).filter(([, value]) => value));
}
