// The test's side of the language model: a loopback server that holds each prompt until the test answers it.
import { once } from "node:events";
import { createServer, ServerResponse } from "node:http";
import { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";

export interface Prompt {
  text: string;
  authorization: string | undefined;
  response: ServerResponse;
}

/** Answers as a chat-completions server does. */
export function stream({ response }: Prompt, content: string): void {
  const chunks = [
    { choices: [{ index: 0, delta: { content }, finish_reason: "stop" }] },
    { choices: [], usage: { prompt_tokens: 4200, completion_tokens: 90 } },
  ];
  response.writeHead(200, { "Content-Type": "text/event-stream" });
  response.end(`${chunks.map((chunk) => `data: ${JSON.stringify(chunk)}\n\n`).join("")}data: [DONE]\n\n`);
}

export class Model {
  readonly waiting: Prompt[] = [];
  private readonly server = createServer((request, response) => {
    void text(request).then((body) => {
      this.waiting.push({ text: body, authorization: request.headers.authorization, response });
    });
  });

  get url(): string {
    return `http://127.0.0.1:${(this.server.address() as AddressInfo).port}`;
  }

  async listen(): Promise<string> {
    await once(this.server.listen(0, "127.0.0.1"), "listening");
    return this.url;
  }

  close(): void {
    this.server.closeAllConnections();
    this.server.close();
  }
}
