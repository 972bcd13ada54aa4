// Installs the bundled wheel into an environment of the extension's own.
import { spawn, spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { readFileSync, readdirSync } from "node:fs";
import { mkdir, rm } from "node:fs/promises";
import * as path from "node:path";
import * as vscode from "vscode";
import { onPath, SERVER } from "./locate";

const PYTHONS = ["python3", "python3.13", "python3.12", "python3.11"];
const IS_SUITABLE = "import sys, ensurepip; sys.exit(sys.version_info < (3, 11))";

type Step = [program: string, ...args: string[]];

export class PrivateEnvironment {
  private readonly wheel: string;
  private readonly folder: string;
  /** Named for the wheel's content, so that an update of the extension never talks to an older server. */
  private readonly environment: string;
  readonly server: string;

  constructor(
    context: vscode.ExtensionContext,
    private readonly log: vscode.OutputChannel,
  ) {
    const dist = context.asAbsolutePath("dist");
    const name = readdirSync(dist).find((file) => file.endsWith(".whl"));
    if (!name) {
      throw new Error("This build of kopt holds no server. Build it with `npm run package`.");
    }
    this.wheel = path.join(dist, name);
    this.folder = path.join(context.globalStorageUri.fsPath, "server");
    const digest = createHash("sha256").update(readFileSync(this.wheel)).digest("hex");
    this.environment = path.join(this.folder, digest.slice(0, 12));
    this.server = path.join(this.environment, "bin", SERVER);
  }

  async install(): Promise<void> {
    const steps = this.steps();
    const title = "Installing the kopt server and NVIDIA's compiler";
    const options = { location: vscode.ProgressLocation.Notification, title, cancellable: true };
    await vscode.window.withProgress(options, async (_progress, token) => {
      const abort = new AbortController();
      token.onCancellationRequested(() => abort.abort());
      await rm(this.folder, { recursive: true, force: true });
      await mkdir(this.folder, { recursive: true });
      try {
        for (const step of steps) {
          await this.run(step, abort.signal);
        }
      } catch (error) {
        await rm(this.folder, { recursive: true, force: true, maxRetries: 3 });
        throw token.isCancellationRequested ? new vscode.CancellationError() : error;
      }
    });
  }

  private steps(): Step[] {
    const installed = path.join(this.environment, "bin", "python");
    const python = PYTHONS.map(onPath).find((file) => file && spawnSync(file, ["-I", "-c", IS_SUITABLE]).status === 0);
    if (python) {
      return [
        [python, "-m", "venv", this.environment],
        [installed, "-m", "pip", "install", "--disable-pip-version-check", this.wheel],
      ];
    }
    const uv = onPath("uv");
    if (uv) {
      return [
        [uv, "venv", "--python", ">=3.11", this.environment],
        [uv, "pip", "install", "--python", installed, this.wheel],
      ];
    }
    throw new Error("kopt needs Python 3.11 or later with its venv module (python3-venv), or uv. Install one of them.");
  }

  private run([program, ...args]: Step, signal: AbortSignal): Promise<void> {
    this.log.appendLine(`$ ${program} ${args.join(" ")}`);
    return new Promise((resolve, reject) => {
      const child = spawn(program, args, { cwd: this.folder, signal, stdio: ["ignore", "pipe", "pipe"] });
      for (const stream of [child.stdout, child.stderr]) {
        stream.on("data", (chunk: Buffer) => this.log.append(chunk.toString()));
      }
      child.on("error", reject);
      child.on("close", (status) => {
        if (status === 0) {
          resolve();
        } else {
          reject(new Error("The kopt server did not install. The log gives the reason; it is often the network."));
        }
      });
    });
  }
}
