// The status bar: the GPU, the running jobs, the results that wait, or why kopt is off.
import * as vscode from "vscode";
import { Connection } from "./connection";
import { nameOf, Status } from "./protocol";

const IDLE: Status = { device: null, jobs: [], results: [] };

export class StatusBar {
  private readonly item = vscode.window.createStatusBarItem("kopt", vscode.StatusBarAlignment.Right, 100);
  private status = IDLE;

  constructor(
    context: vscode.ExtensionContext,
    private readonly connection: Connection,
  ) {
    this.item.name = "kopt";
    context.subscriptions.push(this.item, vscode.commands.registerCommand("kopt.showJobs", () => this.showJobs()));
    connection.onRunning((running) => {
      if (running) {
        this.update(IDLE);
      } else {
        this.off("The kopt server is not running. Click to start it.", "kopt.restart");
      }
    });
  }

  update(status: Status): void {
    this.status = status;
    const { device, jobs, results } = status;
    const [job] = jobs;
    const parts = [device ? (device.isGpu ? device.name.replace(/^NVIDIA /, "") : "no GPU") : "kopt"];
    if (job) {
      parts.push(`${job.activity} ${nameOf(job.kernel)}${jobs.length > 1 ? ` +${jobs.length - 1}` : ""}`);
    }
    if (results.length > 0) {
      parts.push(`${results.length} to review`);
    }
    const where = device?.isGpu ? `kopt times kernels on ${device.name}.` : "kopt predicts and verifies on the CPU.";
    const tooltip = [device ? where : "kopt", ...jobs.map(({ kernel, text }) => `${nameOf(kernel)}: ${text}`)].join("\n");
    const command = parts.length > 1 ? "kopt.showJobs" : "kopt.kernels.focus";
    this.show(`$(${job ? "sync~spin" : "chip"}) ${parts.join(" · ")}`, tooltip, command);
  }

  off(reason: string, command: string): void {
    this.status = IDLE;
    this.show("$(circle-slash) kopt is off", reason, command);
  }

  private show(text: string, tooltip: string, command: string): void {
    Object.assign(this.item, { text, tooltip, command });
    this.item.show();
  }

  private async showJobs(): Promise<void> {
    const { jobs, results } = this.status;
    const choices = [
      ...results.map((target) => ({ label: `Review ${nameOf(target.kernel)}`, detail: target.verdict, run: "reviewOffer" as const, target })),
      ...jobs.map((target) => ({ label: `Cancel ${nameOf(target.kernel)}`, detail: target.text, run: "cancel" as const, target })),
    ].map((choice) => ({ ...choice, description: choice.target.uri && vscode.workspace.asRelativePath(vscode.Uri.parse(choice.target.uri)) }));
    if (choices.length === 0) {
      void vscode.window.showInformationMessage("kopt is running no job, and no result is waiting.");
      return;
    }
    const choice = await vscode.window.showQuickPick(choices, { title: "Jobs and results" });
    if (choice) {
      await this.connection.run(choice.run, choice.target);
    }
  }
}
