// Shows a search's result as a diff with Apply and Discard. The server holds the result and makes the edit.
import * as path from "node:path";
import * as vscode from "vscode";
import { Connection } from "./connection";
import { Panel } from "./panel";
import { Offer, offerClosedNotification, offerNotification, Target } from "./protocol";

const SCHEME = "kopt-offer";
const TYPING_PAUSE_MS = 3000;

function targetOf(uri: vscode.Uri | undefined): Target | undefined {
  return uri?.scheme === SCHEME ? (JSON.parse(uri.query) as Target) : undefined;
}

function proposalIn(tab: vscode.Tab | undefined): vscode.Uri | undefined {
  return tab?.input instanceof vscode.TabInputTextDiff ? tab.input.modified : undefined;
}

/** The column in which a document is on show, so that nothing opens on top of the panel. */
export function columnOf(uri: string): vscode.ViewColumn | undefined {
  const holds = (tab: vscode.Tab) => tab.input instanceof vscode.TabInputText && tab.input.uri.toString() === uri;
  return vscode.window.tabGroups.all.find((group) => group.tabs.some(holds))?.viewColumn;
}

export class Offers {
  private readonly texts = new Map<string, string>();
  private serial = 0;
  private lastTyped = 0;

  constructor(
    context: vscode.ExtensionContext,
    private readonly connection: Connection,
    private readonly panel: Panel,
  ) {
    connection.onClient((client) => {
      client.onNotification(offerNotification, (offer) => void this.arrived(offer));
      client.onNotification(offerClosedNotification, (target) => void this.close(target));
    });
    connection.onCommand(() => (this.lastTyped = 0));
    context.subscriptions.push(
      vscode.workspace.registerTextDocumentContentProvider(SCHEME, {
        provideTextDocumentContent: (uri) => this.texts.get(uri.toString()),
      }),
      vscode.workspace.onDidCloseTextDocument(({ uri }) => this.texts.delete(uri.toString())),
      vscode.workspace.onDidChangeTextDocument(({ document, contentChanges }) => {
        if (contentChanges.length > 0 && document.uri.scheme === "file") {
          this.lastTyped = Date.now();
        }
      }),
      vscode.commands.registerCommand("kopt.offer.apply", (uri?: vscode.Uri) => this.decide("applyOffer", uri)),
      vscode.commands.registerCommand("kopt.offer.discard", (uri?: vscode.Uri) => this.decide("discardOffer", uri)),
    );
  }

  private async arrived(offer: Offer): Promise<void> {
    // A diff that opens under someone's fingers would swallow their keys.
    if (Date.now() - this.lastTyped < TYPING_PAUSE_MS) {
      if (await vscode.window.showInformationMessage(offer.message, "Review")) {
        await this.connection.run("reviewOffer", offer);
      }
      return;
    }
    await this.close(offer);
    this.panel.show(offer);
    for (const file of offer.files.toReversed()) {
      const name = path.basename(vscode.Uri.parse(file.uri).path);
      const [before, after] = [file.before, file.after].map((text) => this.remember(offer, name, text));
      const options = { preview: false, viewColumn: columnOf(offer.uri) };
      await vscode.commands.executeCommand("vscode.diff", before, after, `${offer.kernel}: ${offer.verdict}`, options);
    }
  }

  private remember({ uri, kernel }: Target, name: string, text: string): vscode.Uri {
    const query = JSON.stringify({ uri, kernel, serial: this.serial++ });
    const address = vscode.Uri.from({ scheme: SCHEME, path: `/${name}`, query });
    this.texts.set(address.toString(), text);
    return address;
  }

  private async decide(command: "applyOffer" | "discardOffer", uri: vscode.Uri | undefined): Promise<void> {
    const target = targetOf(uri) ?? targetOf(proposalIn(vscode.window.tabGroups.activeTabGroup.activeTab));
    if (target) {
      await this.connection.run(command, target);
    }
  }

  private async close({ uri, kernel }: Target): Promise<void> {
    const isOurs = (target: Target | undefined) => target?.uri === uri && target.kernel === kernel;
    const tabs = vscode.window.tabGroups.all.flatMap((group) => group.tabs);
    await vscode.window.tabGroups.close(tabs.filter((tab) => isOurs(targetOf(proposalIn(tab)))));
  }
}
