// Links a listing with its source in both directions, and marks its changes, its stalls and its staleness.
import * as vscode from "vscode";

/** A URI and a 0-based line. */
type Frame = [string, number];

/** What the server sends beside a listing's text. The two long lists have an entry for each line. */
export interface Details {
  stale: boolean;
  /** The instruction's own line, then each call that led there. */
  origins: Frame[][];
  /** Of the kernel's stall samples. */
  shares: number[];
  instances: string[];
  hasResult: boolean;
}

const HOT = 0.05;

const { Left, Center, Right } = vscode.OverviewRulerLane;
const theme = (name: string) => new vscode.ThemeColor(name);

function wholeLine(backgroundColor: string | vscode.ThemeColor, ruler: string, lane: vscode.OverviewRulerLane) {
  const mark = { overviewRulerColor: theme(`editorOverviewRuler.${ruler}Foreground`), overviewRulerLane: lane };
  return vscode.window.createTextEditorDecorationType({ isWholeLine: true, backgroundColor, ...mark });
}

const normal = (uri: string) => vscode.Uri.parse(uri).toString();
const ranges = (lines: number[]) => lines.map((line) => new vscode.Range(line, 0, line, 0));
const where = <T>(items: T[], test: (item: T) => unknown) => items.flatMap((item, line) => (test(item) ? [line] : []));

/** Scrolls to the nearest run of lines, unless one of them is in view. */
function reveal(editor: vscode.TextEditor, lines: number[]): void {
  const top = editor.visibleRanges[0]?.start.line ?? 0;
  const [nearest] = lines.toSorted((a, b) => Math.abs(a - top) - Math.abs(b - top));
  if (nearest !== undefined && !ranges(lines).some((line) => editor.visibleRanges.some((shown) => shown.contains(line)))) {
    const end = (line: number, step: number): number => (lines.includes(line + step) ? end(line + step, step) : line);
    editor.revealRange(new vscode.Range(end(nearest, -1), 0, end(nearest, 1), 0), vscode.TextEditorRevealType.InCenter);
  }
}

export class Highlights {
  private readonly styles = {
    linked: wholeLine(theme("editor.selectionHighlightBackground"), "selectionHighlight", Center),
    added: wholeLine(theme("diffEditor.insertedLineBackground"), "added", Left),
    removed: wholeLine(theme("diffEditor.removedLineBackground"), "deleted", Left),
    // No theme colour is sure to differ from the link's.
    hot: wholeLine("#f0883e48", "warning", Right),
    stale: vscode.window.createTextEditorDecorationType({ opacity: "0.5" }),
  };

  constructor(
    context: vscode.ExtensionContext,
    private readonly detailsOf: (document: vscode.TextDocument) => Details | undefined,
  ) {
    context.subscriptions.push(
      ...Object.values(this.styles),
      vscode.window.onDidChangeTextEditorSelection(({ textEditor, kind }) => {
        // A listing's new text moves its cursor too, with no `kind`, and the user did not ask to go there.
        if (textEditor === vscode.window.activeTextEditor) {
          this.link(kind !== undefined || !this.detailsOf(textEditor.document));
        }
      }),
      vscode.window.onDidChangeActiveTextEditor(() => this.link(false)),
      vscode.window.onDidChangeVisibleTextEditors(() => this.paint()),
      vscode.workspace.onDidChangeTextDocument(({ document }) => this.detailsOf(document) && this.paint()),
    );
  }

  paint(): void {
    for (const [editor, details] of this.listings()) {
      const lines = editor.document.getText().split("\n");
      editor.setDecorations(this.styles.added, ranges(where(lines, (line) => line.startsWith("+"))));
      editor.setDecorations(this.styles.removed, ranges(where(lines, (line) => line.startsWith("-"))));
      editor.setDecorations(this.styles.hot, ranges(where(details.shares, (share) => share >= HOT)));
      editor.setDecorations(this.styles.stale, details.stale ? [new vscode.Range(1, 0, lines.length, 0)] : []);
    }
    const active = vscode.window.activeTextEditor;
    this.link(active !== undefined && !this.detailsOf(active.document));
  }

  private listings(): [vscode.TextEditor, Details][] {
    return vscode.window.visibleTextEditors.flatMap((editor) => {
      const details = this.detailsOf(editor.document);
      return details ? [[editor, details]] : [];
    });
  }

  /** Marks what belongs to the cursor's line in every other editor. The focus and the cursors stay. */
  private link(revealing: boolean): void {
    const active = vscode.window.activeTextEditor;
    const line = active?.selection.active.line ?? -1;
    const own = active && this.detailsOf(active.document);
    const frames = own?.origins[line] ?? [];
    // From a listing, the other instructions of the same source line are marked too.
    const cursor: Frame | undefined = own ? frames[0] : active && [active.document.uri.toString(), line];
    const isCursor = ([uri, at]: Frame) => at === cursor?.[1] && normal(uri) === normal(cursor[0]);
    for (const editor of vscode.window.visibleTextEditors) {
      const details = this.detailsOf(editor.document);
      const lines = details
        ? where(details.origins, (origin) => origin.some(isCursor))
        : frames.filter(([uri]) => normal(uri) === editor.document.uri.toString()).map(([, at]) => at);
      editor.setDecorations(this.styles.linked, ranges(lines));
      if (revealing && editor !== active) {
        reveal(editor, lines);
      }
    }
  }
}
