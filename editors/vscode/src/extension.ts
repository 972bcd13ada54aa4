import * as vscode from "vscode";
import { registerActions } from "./actions";
import { Assembly } from "./assembly";
import { Connection } from "./connection";
import { KernelList } from "./kernels";
import { askForKey, forgetKeys } from "./keys";
import { Launcher } from "./launcher";
import { lendModels } from "./models";
import { Offers } from "./offers";
import { Panel } from "./panel";
import { ProgramView } from "./program";
import { changedNotification, openSettingNotification } from "./protocol";
import { whenWanted } from "./cuda-files";
import { StatusBar } from "./status";

let active: Connection | undefined;

export function activate(context: vscode.ExtensionContext): void {
  const log = vscode.window.createOutputChannel("kopt");
  const connection = (active = new Connection(log));
  const status = new StatusBar(context, connection);
  const panel = new Panel(connection);
  const kernels = new KernelList(context, connection);
  const launcher = new Launcher(context, connection, status, log);
  new Offers(context, connection, panel);
  new Assembly(context, connection);
  new ProgramView(context, connection);
  registerActions(context, connection, panel);
  lendModels(connection);

  connection.onRunning((running) => vscode.commands.executeCommand("setContext", "kopt.running", running));
  connection.onClient((client) =>
    client.onNotification(changedNotification, (change) => {
      status.update(change);
      panel.changed(change.uri);
      void (change.uri && kernels.changed(change.uri));
    }),
  );

  connection.onClient((client) =>
    client.onNotification(openSettingNotification, ({ name }) => {
      const [command, ...more] = name === "apiKey" ? ["kopt.setApiKey"] : ["workbench.action.openSettings", `kopt.${name}`];
      void vscode.commands.executeCommand(command, ...more);
    }),
  );

  context.subscriptions.push(
    log,
    vscode.lm.registerMcpServerDefinitionProvider("kopt", launcher),
    vscode.commands.registerCommand("kopt.showLog", () => log.show()),
    vscode.commands.registerCommand("kopt.restart", () => launcher.restart()),
    vscode.commands.registerCommand("kopt.installServer", () => launcher.install()),
    vscode.commands.registerCommand("kopt.setApiKey", async () => {
      if (await askForKey(context.secrets)) {
        await launcher.restart();
        void vscode.window.showInformationMessage("The key is stored. The next search uses it.");
      }
    }),
    vscode.commands.registerCommand("kopt.clearApiKeys", async () => {
      await forgetKeys(context.secrets);
      await launcher.restart();
    }),
    vscode.workspace.onDidGrantWorkspaceTrust(() => launcher.restartIfWanted()),
    vscode.workspace.onDidChangeConfiguration(async (change) => {
      if (change.affectsConfiguration("kopt.serverPath")) {
        await launcher.restartIfWanted();
      } else if (change.affectsConfiguration("kopt")) {
        launcher.settingsChanged();
        await connection.sendOptions();
      }
    }),
  );
  whenWanted(context, () => void launcher.restart());
}

export function deactivate(): Promise<void> | undefined {
  return active?.stop();
}
