// The commands that act on one kernel, from the palette, the kernel list or the panel.
import * as vscode from "vscode";
import { Connection } from "./connection";
import { columnOf } from "./offers";
import { Panel } from "./panel";
import { kernelsRequest, panelRequest, PROGRAM, Target } from "./protocol";

export function registerActions(context: vscode.ExtensionContext, connection: Connection, panel: Panel): void {
  const actions: Record<string, (target: Target) => Promise<void> | void> = {
    optimize: (target) => connection.run("optimize", target),
    optimizeWithHint: (target) => optimizeWithHint(connection, target),
    profile: (target) => connection.run("profile", target),
    assembly: (target) => connection.run("assembly", target),
    history: (target) => panel.show(target),
    restore: (target) => restore(connection, target),
  };
  for (const [name, act] of Object.entries(actions)) {
    const command = vscode.commands.registerCommand(`kopt.kernel.${name}`, async (given?: Target | vscode.Uri) => {
      const target = given && "kernel" in given ? given : (panel.targetOf(given) ?? (await kernelAtCursor(connection)));
      if (target) {
        await reveal(target);
        await act(target);
      }
    });
    context.subscriptions.push(command);
  }
  connection.onCommand((target) => {
    // The server shows the program's panel, once it has the program's commands.
    if (target.kernel !== PROGRAM && ["kopt.optimize", "kopt.resume"].includes(target.command)) {
      panel.show(target);
    }
  });
}

/** The server knows only open files, and the kernel list also names others. */
async function reveal({ uri }: Target): Promise<void> {
  const viewColumn = columnOf(uri) ?? vscode.ViewColumn.One;
  await vscode.window.showTextDocument(vscode.Uri.parse(uri), { preview: false, viewColumn });
}

async function optimizeWithHint(connection: Connection, target: Target): Promise<void> {
  const question = { title: `Optimize ${target.kernel}`, prompt: "What should the model try, or keep as it is?" };
  const hint = await vscode.window.showInputBox({ ...question, ignoreFocusOut: true });
  if (hint !== undefined) {
    await connection.run("optimize", target, hint);
  }
}

async function kernelAtCursor(connection: Connection): Promise<Target | undefined> {
  const editor = vscode.window.activeTextEditor;
  const kernels = editor && (await connection.request(kernelsRequest, { uris: [editor.document.uri.toString()] }));
  if (!editor || !kernels?.length) {
    const [reason, button, command] =
      editor && !kernels
        ? ["The kopt server is not running.", "Start It", "kopt.restart"]
        : ["This editor shows no CUDA kernel.", "List the Kernels", "kopt.kernels.focus"];
    void vscode.window.showInformationMessage(reason, button).then((pressed) => pressed && vscode.commands.executeCommand(command));
    return undefined;
  }
  const line = editor.selection.active.line;
  const atCursor = kernels.find((kernel) => kernel.firstLine <= line && line <= kernel.lastLine);
  if (atCursor ?? kernels.length === 1) {
    return atCursor ?? kernels[0];
  }
  const choices = kernels.map((entry) => ({ label: entry.kernel, description: entry.headline, entry }));
  return (await vscode.window.showQuickPick(choices, { title: "Which kernel?" }))?.entry;
}

async function restore(connection: Connection, { uri, kernel }: Target): Promise<void> {
  const versions = (await connection.request(panelRequest, { uri, kernel }))?.versions ?? [];
  if (versions.length === 0) {
    void vscode.window.showInformationMessage(`No other version of ${kernel} has been timed.`);
    return;
  }
  const version = await vscode.window.showQuickPick(versions, { title: `Restore ${kernel}` });
  if (version) {
    await connection.run("restore", { uri, kernel }, version.fingerprint);
  }
}
