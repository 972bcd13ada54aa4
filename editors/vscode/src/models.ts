// Lends the editor's own language models to a search. The server asks only after the user chose Optimize.
import * as vscode from "vscode";
import { Connection } from "./connection";
import { askModelRequest, hasModelRequest } from "./protocol";

async function chooseModel(): Promise<vscode.LanguageModelChat | undefined> {
  const wanted = vscode.workspace.getConfiguration("kopt").get<string>("model");
  const models = await vscode.lm.selectChatModels();
  return wanted ? models.find((model) => [model.id, model.family].includes(wanted)) : models[0];
}

async function ask(system: string, prompt: string, token: vscode.CancellationToken): Promise<string> {
  const model = await chooseModel();
  if (!model) {
    throw new Error("No language model in the editor matches. Check the setting kopt.model, or set an API key.");
  }
  const messages = [system, prompt].map((text) => vscode.LanguageModelChatMessage.User(text));
  const justification = "kopt sends the kernel and its profile, to get proposals for a faster one.";
  const response = await model.sendRequest(messages, { justification }, token);
  let reply = "";
  for await (const piece of response.text) {
    reply += piece;
  }
  return reply;
}

export function lendModels(connection: Connection): void {
  connection.onClient((client) => {
    client.onRequest(hasModelRequest, async () => (await chooseModel()) !== undefined);
    client.onRequest(askModelRequest, ({ system, prompt }, token) => ask(system, prompt, token));
  });
}
