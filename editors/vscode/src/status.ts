// The status bar: the GPU, the running job, or why kopt is off.
import * as vscode from "vscode";
import { Connection } from "./connection";
import { Status } from "./protocol";

export class StatusBar {
  private readonly item = vscode.window.createStatusBarItem("kopt", vscode.StatusBarAlignment.Right, 100);
  private jobs: Status["jobs"] = [];

  constructor(
    context: vscode.ExtensionContext,
    private readonly connection: Connection,
  ) {
    this.item.name = "kopt";
    context.subscriptions.push(this.item, vscode.commands.registerCommand("kopt.showJobs", () => this.showJobs()));
    connection.onRunning((running) => {
      if (running) {
        this.update({ device: null, jobs: [] });
      } else {
        this.off("The kopt server is not running. Click to start it.", "kopt.restart");
      }
    });
  }

  update({ device, jobs }: Status): void {
    this.jobs = jobs;
    const [job] = jobs;
    const place = device ? (device.isGpu ? device.name.replace(/^NVIDIA /, "") : "no GPU") : "kopt";
    const more = jobs.length > 1 ? ` +${jobs.length - 1}` : "";
    const text = job ? `$(sync~spin) ${place} · ${job.activity} ${job.kernel}${more}` : `$(chip) ${place}`;
    const tooltip = device?.isGpu ? `kopt times kernels on ${device.name}.` : "kopt predicts and verifies on the CPU.";
    this.show(text, device ? tooltip : "kopt", job ? "kopt.showJobs" : "kopt.kernels.focus");
  }

  off(reason: string, command: string): void {
    this.jobs = [];
    this.show("$(circle-slash) kopt is off", reason, command);
  }

  private show(text: string, tooltip: string, command: string): void {
    Object.assign(this.item, { text, tooltip, command });
    this.item.show();
  }

  private async showJobs(): Promise<void> {
    if (this.jobs.length === 0) {
      void vscode.window.showInformationMessage("kopt is running no job.");
      return;
    }
    const choices = this.jobs.map((job) => ({ label: `Cancel ${job.activity.toLowerCase()} ${job.kernel}`, job }));
    const choice = await vscode.window.showQuickPick(choices, { title: "Running jobs" });
    if (choice) {
      await this.connection.run("cancel", choice.job);
    }
  }
}
