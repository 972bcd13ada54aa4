// The view that lists the workspace's kernels, file by file.
import * as vscode from "vscode";
import { Connection } from "./connection";
import { KernelEntry, kernelsRequest } from "./protocol";

const FILES = ["**/*.{cu,cuh}", "**/*.{h,hpp,inl}", "**/*.py"];
const NOT_THE_USERS = "**/{node_modules,site-packages,.git}/**";
const MOST_FILES = 2000;

/** A file's URI, or a kernel in it. */
type Node = string | KernelEntry;

export class KernelList implements vscode.TreeDataProvider<Node> {
  private readonly files = new Map<string, KernelEntry[]>();
  private readonly edited = new vscode.EventEmitter<undefined>();
  readonly onDidChangeTreeData = this.edited.event;
  private scan: Promise<void> | undefined;

  constructor(
    context: vscode.ExtensionContext,
    private readonly connection: Connection,
  ) {
    const watcher = vscode.workspace.createFileSystemWatcher("**/*.{cu,cuh,h,hpp,inl,py}");
    for (const listen of [watcher.onDidCreate, watcher.onDidChange, watcher.onDidDelete]) {
      listen((uri) => uri.path.includes("/site-packages/") || this.changed(uri.toString()));
    }
    connection.onRunning(() => {
      this.scan = undefined;
      this.edited.fire(undefined);
    });
    context.subscriptions.push(watcher, vscode.window.registerTreeDataProvider("kopt.kernels", this));
  }

  /** Nothing is read until the view has been opened. */
  async changed(uri: string): Promise<void> {
    if (this.scan && (await this.read([uri]))) {
      this.edited.fire(undefined);
    }
  }

  async getChildren(parent?: Node): Promise<Node[]> {
    await (this.scan ??= this.readAll());
    if (parent) {
      return typeof parent === "string" ? (this.files.get(parent) ?? []) : [];
    }
    return [...this.files.keys()].filter((uri) => this.files.get(uri)?.length).sort();
  }

  getTreeItem(node: Node): vscode.TreeItem {
    if (typeof node === "string") {
      const file = new vscode.TreeItem(vscode.Uri.parse(node), vscode.TreeItemCollapsibleState.Expanded);
      return Object.assign(file, { id: node, description: true, iconPath: vscode.ThemeIcon.File });
    }
    const selection = new vscode.Range(node.line, 0, node.line, 0);
    return Object.assign(new vscode.TreeItem(node.kernel), {
      id: `${node.uri} ${node.kernel}`,
      description: node.headline,
      tooltip: node.headline || "Open the file to measure this kernel.",
      iconPath: new vscode.ThemeIcon("symbol-function"),
      contextValue: "kernel",
      command: { title: "Open", command: "vscode.open", arguments: [vscode.Uri.parse(node.uri), { selection }] },
    });
  }

  private async readAll(): Promise<void> {
    for (const pattern of FILES) {
      const found = await vscode.workspace.findFiles(pattern, NOT_THE_USERS, MOST_FILES);
      await this.read(found.map((uri) => uri.toString()));
    }
  }

  /** True if anything differs from what is on show. */
  private async read(uris: string[]): Promise<boolean> {
    const snapshot = () => JSON.stringify(uris.map((uri) => this.files.get(uri) ?? []));
    const kernels = (await this.connection.request(kernelsRequest, { uris })) ?? [];
    const before = snapshot();
    for (const uri of uris) {
      this.files.set(uri, []);
    }
    for (const kernel of kernels) {
      this.files.get(kernel.uri)?.push(kernel);
    }
    return snapshot() !== before;
  }
}
