const vscode = require("vscode");

const MODEL = { id: "test", name: "Test", family: "test", version: "1", capabilities: {} };

exports.activate = () =>
  vscode.lm.registerLanguageModelChatProvider("kopt-test", {
    provideLanguageModelChatInformation: () => [{ ...MODEL, maxInputTokens: 100000, maxOutputTokens: 10000 }],
    provideTokenCount: async () => 1,
    async provideLanguageModelChatResponse(_model, messages, _options, progress) {
      const body = messages.flatMap((message) => message.content.map((part) => part.value)).join("\n");
      const response = await fetch(process.env.TEST_MODEL_URL, { method: "POST", body });
      progress.report(new vscode.LanguageModelTextPart(await response.text()));
    },
  });
