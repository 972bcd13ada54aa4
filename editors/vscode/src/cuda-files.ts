// C++ and Python files count only where they hold CUDA. In any other, kopt starts nothing and shows nothing.
import * as vscode from "vscode";

function holdsCuda(document: vscode.TextDocument): boolean {
  if (!mayBePlain(document) || document.uri.scheme !== "file") {
    return document.languageId === "cuda-cpp";
  }
  const text = document.getText();
  return text.includes("__global__") && (document.languageId === "cpp" || text.includes("load_inline"));
}

/** Calls `start` once: at once, unless it is a plain C++ or Python file that activated the extension. */
export function whenWanted(context: vscode.ExtensionContext, start: () => void): void {
  const open = vscode.workspace.textDocuments;
  let started = false;
  const notice = (document?: vscode.TextDocument) => {
    const active = vscode.window.activeTextEditor?.document;
    void vscode.commands.executeCommand("setContext", "kopt.holdsCuda", active !== undefined && holdsCuda(active));
    if (!started && (document ? holdsCuda(document) : open.some(holdsCuda) || !open.some(mayBePlain))) {
      started = true;
      start();
    }
  };
  context.subscriptions.push(
    vscode.workspace.onDidOpenTextDocument(notice),
    vscode.workspace.onDidSaveTextDocument(notice),
    vscode.window.onDidChangeActiveTextEditor((editor) => editor && notice(editor.document)),
  );
  notice();
}

function mayBePlain(document: vscode.TextDocument): boolean {
  return ["cpp", "python"].includes(document.languageId);
}
