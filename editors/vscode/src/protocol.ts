// What the server and this extension say to each other beyond LSP.
import { NotificationType, RequestType } from "vscode-languageclient";

export interface Target {
  uri: string;
  kernel: string;
}

/** Lines are 0-based. */
export interface KernelEntry extends Target {
  line: number;
  firstLine: number;
  lastLine: number;
  headline: string;
}

export interface Status {
  device: { name: string; isGpu: boolean } | null;
  jobs: (Target & { activity: string; text: string })[];
  results: (Target & { verdict: string })[];
}

export interface Offer extends Target {
  verdict: string;
  message: string;
  /** False at the end of a search, when the user may be busy with something else. */
  asked: boolean;
  files: { uri: string; before: string; after: string }[];
}

export interface Page {
  html: string;
  versions: { label: string; detail: string; fingerprint: string }[];
}

/** In a command, it stands for the whole program. The URI may then be empty. */
export const PROGRAM = "(program)";

export function nameOf(kernel: string): string {
  return kernel === PROGRAM ? "the program" : kernel;
}

export interface ProgramKernel {
  name: string;
  summary: string;
  reason: string;
  uri: string | null;
  line: number;
}

export interface Program {
  status: string;
  running: boolean;
  /** The verdict of a patch that waits. */
  result: string | null;
  times: string[];
  kernels: ProgramKernel[];
}

export type ProgramCommand = "run" | "build" | "check";

export const programRequest = new RequestType<object, Program, void>("kopt/program");
/** The client asks the user for the missing commands, and saves them in the kopt.toml at `uri`. */
export const askProgramRequest = new RequestType<{ uri: string; missing: ProgramCommand[] }, null, void>("kopt/askProgram");
export const programChangedNotification = new NotificationType<Program>("kopt/programChanged");

export const kernelsRequest = new RequestType<{ uris: string[] }, KernelEntry[], void>("kopt/kernels");
export const panelRequest = new RequestType<Target, Page | null, void>("kopt/panel");
export const hasModelRequest = new RequestType<object, boolean, void>("kopt/hasModel");
export const askModelRequest = new RequestType<{ system: string; prompt: string }, string, void>("kopt/askModel");

export const changedNotification = new NotificationType<Status & { uri: string }>("kopt/changed");
export const showPanelNotification = new NotificationType<Target>("kopt/showPanel");
export const offerNotification = new NotificationType<Offer>("kopt/offer");
/** `name` is an option's, or `apiKey`. */
export const openSettingNotification = new NotificationType<{ name: string }>("kopt/openSetting");
export const saveAllNotification = new NotificationType<object>("kopt/saveAll");
export const offerClosedNotification = new NotificationType<Target>("kopt/offerClosed");

export type ServerCommand = "assembly" | "optimize" | "profile" | "cancel" | "restore" | "reviewOffer" | "applyOffer" | "discardOffer";
