// The official TypeScript client: connects to the given command or URL, makes the given calls, and prints their results.
import { createRequire } from "node:module";

const [directory, calls, command, ...args] = process.argv.slice(2);
const require = createRequire(`${directory}/`);
const { Client, StreamableHTTPClientTransport } = require("@modelcontextprotocol/client");
const { StdioClientTransport } = require("@modelcontextprotocol/client/stdio");

const client = new Client({ name: "test", version: "1" }, { capabilities: { elicitation: { form: {} } } });
client.setRequestHandler("elicitation/create", async () => ({ action: "accept", content: {} }));
await client.connect(
  command.startsWith("http")
    ? new StreamableHTTPClientTransport(new URL(command), { requestInit: { headers: { Authorization: args[0] } } })
    : new StdioClientTransport({ command, args }),
);
await client.listTools();
const results = [];
for (const [name, values] of JSON.parse(calls)) results.push(await client.callTool({ name, arguments: values }));
console.log(JSON.stringify(results));
await client.close();
