// Drives the official client. Arguments: its installation directory, the URL, and a JSON list of steps.
// A step may `say` a message, `reply` to every open interrupt, or `reload` the page. Prints the state after each.
import { createRequire } from "node:module";

const [directory, url, steps] = process.argv.slice(2);
const { HttpAgent } = createRequire(`${directory}/`)("@ag-ui/client");
const createAgent = () => new HttpAgent({ url, threadId: "chat", headers: { Authorization: "alice" } });

let agent = createAgent();
const states = [];
for (const step of JSON.parse(steps)) {
  if (step.reload) agent = createAgent();
  if (step.say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: step.say });
  const resume = step.reply && agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...step.reply }));
  const types = [];
  const { result } = await agent.runAgent({ resume }, { onEvent: ({ event }) => void types.push(event.type) });
  states.push(structuredClone({ types, result, messages: agent.messages, interrupts: agent.pendingInterrupts }));
}
console.log(JSON.stringify(states));
