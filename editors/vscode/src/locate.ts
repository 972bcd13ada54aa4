// Finds the server: by setting, then in the Python environment, then on PATH, then in the private environment.
import { accessSync, constants, statSync } from "node:fs";
import { homedir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";

export const SERVER = "kopt-lsp";

interface PythonApi {
  environments?: { getActiveEnvironmentPath(): { path: string } };
}

export function isProgram(file: string): boolean {
  try {
    accessSync(file, constants.X_OK);
    return statSync(file).isFile();
  } catch {
    return false;
  }
}

export function onPath(name: string): string | undefined {
  const folders = (process.env.PATH ?? "").split(path.delimiter).filter((folder) => path.isAbsolute(folder));
  return folders.map((folder) => path.join(folder, name)).find(isProgram);
}

export function findServer(privateServer: string): string | undefined {
  const roots = (vscode.workspace.workspaceFolders ?? []).map((folder) => folder.uri.fsPath);
  const configured = vscode.workspace.getConfiguration("kopt").get<string>("serverPath");
  if (configured) {
    const root = roots[0] ?? homedir();
    const expanded = configured.replace(/^~(?=\/)/, homedir()).replace("${workspaceFolder}", root);
    const program = expanded.includes("/") ? path.resolve(root, expanded) : onPath(expanded);
    if (!program || !isProgram(program)) {
      throw new Error(`kopt.serverPath names ${configured}, which is not a program. Correct the setting, or empty it.`);
    }
    return program;
  }
  const environments = [...activeEnvironment(), ...roots.map((root) => path.join(root, ".venv", "bin"))];
  const candidates = [...environments.map((folder) => path.join(folder, SERVER)), onPath(SERVER), privateServer];
  return candidates.find((file) => file !== undefined && isProgram(file));
}

function activeEnvironment(): string[] {
  const python = vscode.extensions.getExtension<PythonApi>("ms-python.python");
  const active = python?.isActive ? python.exports.environments?.getActiveEnvironmentPath().path : undefined;
  // The Python extension names either the interpreter or the environment's folder.
  return active && path.isAbsolute(active) ? [path.dirname(active), path.join(active, "bin")] : [];
}
