// An agent with one tool, on the Vercel AI SDK: node vercel_agent.mjs PROVIDER MODEL TASK
import { execSync } from "node:child_process";
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { jsonSchema, stepCountIs, streamText, tool } from "ai";

const [provider, model, prompt] = process.argv.slice(2);
const shell = tool({
  description: "Run a shell command.",
  inputSchema: jsonSchema({
    type: "object",
    properties: { command: { type: "string" } },
    required: ["command"],
  }),
  execute: async ({ command }) => execSync(command, { encoding: "utf8", stdio: "pipe" }),
});
const result = streamText({
  model: { anthropic, openai }[provider](model),
  prompt,
  tools: { shell },
  stopWhen: stepCountIs(50),
  onError: ({ error }) => {
    console.error(error.message);
    process.exitCode = 1;
  },
});
for await (const text of result.textStream) console.log(text);
