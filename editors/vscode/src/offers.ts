// Shows a search's result as a diff with Apply and Discard. The server holds the result and makes the edit.
import * as path from "node:path";
import * as vscode from "vscode";
import { Connection } from "./connection";
import { Panel } from "./panel";
import { nameOf, Offer, offerClosedNotification, offerNotification, Target } from "./protocol";

const SCHEME = "kopt-offer";

/** The column in which a document is on show, so that nothing opens on top of the panel. */
export function columnOf(uri: string): vscode.ViewColumn | undefined {
  const holds = (tab: vscode.Tab) => tab.input instanceof vscode.TabInputText && tab.input.uri.toString() === uri;
  return vscode.window.tabGroups.all.find((group) => group.tabs.some(holds))?.viewColumn;
}

/** The API has no type for the editor that shows several files' changes, but gives its diffs. */
function isReview(tab: vscode.Tab | undefined): boolean {
  const input = tab?.input as { textDiffs?: unknown[] } | undefined;
  const diff = input?.textDiffs?.[0] ?? input;
  return diff instanceof vscode.TabInputTextDiff && diff.modified.scheme === SCHEME;
}

/** One result is on show at a time, so Apply and Discard can only mean that one. */
export class Offers {
  private readonly texts = new Map<string, string>();
  private shown: Target | undefined;
  private serial = 0;

  constructor(
    context: vscode.ExtensionContext,
    private readonly connection: Connection,
    private readonly panel: Panel,
  ) {
    connection.onClient((client) => {
      client.onNotification(offerNotification, (offer) => void (offer.asked ? this.show(offer) : this.announce(offer)));
      client.onNotification(offerClosedNotification, ({ uri, kernel }) => {
        if (this.shown?.uri === uri && this.shown.kernel === kernel) {
          void this.close();
        }
      });
    });
    // A diff that outlived its server, as after a reload, has nothing behind it. The lens offers the result again.
    connection.onRunning(() => this.close());
    context.subscriptions.push(
      vscode.workspace.registerTextDocumentContentProvider(SCHEME, {
        provideTextDocumentContent: (uri) => this.texts.get(uri.toString()) ?? "",
      }),
      vscode.window.tabGroups.onDidChangeTabs(() => this.noteActiveTab()),
      vscode.window.tabGroups.onDidChangeTabGroups(() => this.noteActiveTab()),
      vscode.commands.registerCommand("kopt.offer.apply", () => this.shown && connection.run("applyOffer", this.shown)),
      vscode.commands.registerCommand("kopt.offer.discard", () => this.shown && connection.run("discardOffer", this.shown)),
    );
  }

  /** A diff that opened by itself would swallow the keys of someone who is typing. */
  private async announce(offer: Offer): Promise<void> {
    if (await vscode.window.showInformationMessage(offer.message, "Review")) {
      await this.connection.run("reviewOffer", offer);
    }
  }

  private async show(offer: Offer): Promise<void> {
    await this.close();
    this.shown = { uri: offer.uri, kernel: offer.kernel };
    const title = `${nameOf(offer.kernel)}: ${offer.verdict}`;
    const files = offer.files.map(({ uri, before, after }) => {
      const file = vscode.Uri.parse(uri);
      return [file, this.remember(file, before), this.remember(file, after)];
    });
    const viewColumn = columnOf(offer.uri) ?? vscode.ViewColumn.One;
    if (files.length === 1) {
      await vscode.commands.executeCommand("vscode.diff", ...files.flat().slice(1), title, { preview: false, viewColumn });
    } else {
      // This command takes no column, and opens in the active one.
      await vscode.window.showTextDocument(vscode.Uri.parse(offer.uri || (offer.files[0]?.uri ?? "")), { viewColumn, preview: false });
      await vscode.commands.executeCommand("vscode.changes", title, files);
    }
    this.panel.show(offer);
  }

  private remember(file: vscode.Uri, text: string): vscode.Uri {
    const name = vscode.workspace.asRelativePath(file);
    const address = vscode.Uri.from({ scheme: SCHEME, path: path.posix.join("/", name), query: `${this.serial++}` });
    this.texts.set(address.toString(), text);
    return address;
  }

  private noteActiveTab(): void {
    const reviewing = vscode.window.tabGroups.all.some((group) => isReview(group.activeTab));
    void vscode.commands.executeCommand("setContext", "kopt.reviewing", reviewing);
  }

  private async close(): Promise<void> {
    this.shown = undefined;
    this.texts.clear();
    await vscode.window.tabGroups.close(vscode.window.tabGroups.all.flatMap((group) => group.tabs.filter(isReview)), true);
  }
}
