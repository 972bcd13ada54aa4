// The language client, across restarts of the server.
import * as vscode from "vscode";
import {
  DidChangeConfigurationNotification,
  LanguageClient,
  MessageType,
  RequestType,
  ShowMessageNotification,
  ShowMessageParams,
  State,
} from "vscode-languageclient/node";
import { PROGRAM, saveAllNotification, ServerCommand, Target } from "./protocol";
import { settings } from "./settings";

const DOCUMENTS = [
  { scheme: "file", language: "cuda-cpp" },
  { scheme: "file", language: "cpp", pattern: "**/*.{cu,cuh,h,hpp,inl,cpp,cc}" },
  { scheme: "file", language: "python", pattern: "**/*.py" },
];

function options(): Record<string, unknown> {
  // The language client already holds a change back for 200 ms.
  return { ...settings(), reviewsOffers: true, debounceMs: 0 };
}

/** VS Code cuts a message to one line unless it has a button, and kopt's messages end with the fix. */
function showWhole({ type, message }: ShowMessageParams): void {
  if (type === MessageType.Error) {
    void vscode.window.showErrorMessage(message, "OK");
  } else if (type === MessageType.Warning) {
    void vscode.window.showWarningMessage(message, "OK");
  } else {
    void vscode.window.showInformationMessage(message, "OK");
  }
}

export class Connection {
  private client: LanguageClient | undefined;
  private readonly created = new vscode.EventEmitter<LanguageClient>();
  private readonly switched = new vscode.EventEmitter<boolean>();
  private readonly commanded = new vscode.EventEmitter<Target & { command: string }>();

  /** Fires before the client starts: the moment to add handlers. */
  readonly onClient = this.created.event;
  readonly onRunning = this.switched.event;
  readonly onCommand = this.commanded.event;

  constructor(private readonly log: vscode.OutputChannel) {}

  async start(command: string, env: NodeJS.ProcessEnv): Promise<void> {
    const client = new LanguageClient(
      "kopt",
      { command, options: { env } },
      {
        documentSelector: DOCUMENTS,
        outputChannel: this.log,
        initializationOptions: options,
        markdown: { isTrusted: false, supportHtml: false },
        middleware: {
          executeCommand: async (name, args, next) => {
            const [uri, kernel] = args as [string, string];
            // The program is built from its files, as by a task.
            if (kernel === PROGRAM && ["kopt.profile", "kopt.optimize"].includes(name)) {
              await vscode.workspace.saveAll(false);
            }
            this.commanded.fire({ command: name, uri, kernel });
            return next(name, args) as unknown;
          },
        },
      },
    );
    this.client = client;
    client.onDidChangeState(({ newState }) => this.switched.fire(newState === State.Running));
    client.onNotification(ShowMessageNotification.type, showWhole);
    client.onNotification(saveAllNotification, () => void vscode.workspace.saveAll(false));
    this.created.fire(client);
    await client.start();
  }

  async stop(): Promise<void> {
    const client = this.client;
    this.client = undefined;
    // A server that does not answer in time is killed by the client; that is no reason not to start another.
    await client?.dispose().catch((error: unknown) => this.log.appendLine(String(error)));
  }

  async sendOptions(): Promise<void> {
    if (this.client?.isRunning()) {
      await this.client.sendNotification(DidChangeConfigurationNotification.type, { settings: { kopt: options() } });
    }
  }

  async request<P, R>(type: RequestType<P, R, void>, params: P): Promise<R | undefined> {
    return this.client?.isRunning() ? this.client.sendRequest(type, params) : undefined;
  }

  async run(command: ServerCommand, target: Target, ...more: string[]): Promise<void> {
    await vscode.commands.executeCommand(`kopt.${command}`, target.uri, target.kernel, ...more);
  }
}
