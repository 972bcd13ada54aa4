// A kernel's or the program's result and search, and a kernel's history. The server renders the page; it has no script and loads nothing.
import * as vscode from "vscode";
import { Connection } from "./connection";
import { nameOf, panelRequest, PROGRAM, showPanelNotification, Target } from "./protocol";

const REDRAW_MS = 400;

function notice(text: string): string {
  return `<!DOCTYPE html><meta http-equiv="Content-Security-Policy" content="default-src 'none'"><p>${text}</p>`;
}

export class Panel {
  private view: vscode.WebviewPanel | undefined;
  private target: Target | undefined;
  private timer: NodeJS.Timeout | undefined;

  constructor(private readonly connection: Connection) {
    connection.onClient((client) => client.onNotification(showPanelNotification, (target) => this.show(target)));
    connection.onRunning(() => this.draw());
  }

  /** The kernel on show, for a command from the panel's title bar, or from the palette while the panel has the focus. */
  targetOf(origin: vscode.Uri | undefined): Target | undefined {
    const isMeant = origin ? origin.scheme === "webview-panel" : this.view?.active;
    return isMeant && this.target?.kernel !== PROGRAM ? this.target : undefined;
  }

  show({ uri, kernel }: Target): void {
    this.target = { uri: kernel === PROGRAM ? "" : uri, kernel };
    if (!this.view) {
      const place = { viewColumn: vscode.ViewColumn.Beside, preserveFocus: true };
      const powers = { enableScripts: false, enableCommandUris: false, localResourceRoots: [] };
      this.view = vscode.window.createWebviewPanel("kopt.panel", "kopt", place, powers);
      this.view.onDidDispose(() => (this.view = undefined));
    }
    this.view.title = `kopt: ${nameOf(kernel)}`;
    this.view.reveal(undefined, true);
    void this.draw();
  }

  changed(uri: string): void {
    if (this.view && uri === this.target?.uri) {
      this.timer ??= setTimeout(() => {
        this.timer = undefined;
        void this.draw();
      }, REDRAW_MS);
    }
  }

  private async draw(): Promise<void> {
    const target = this.target;
    if (!target || !this.view) {
      return;
    }
    const page = await this.connection.request(panelRequest, target).catch(() => undefined);
    const absent = page === null ? "Open this kernel's file to see it here." : "The kopt server is not running.";
    // eslint-disable-next-line @typescript-eslint/no-unnecessary-condition -- The panel may have been closed meanwhile.
    if (this.view && target === this.target) {
      this.view.webview.html = page?.html ?? notice(absent);
    }
  }
}
