// An agent on the `openai` package, which knows nothing of otel-budget.
import OpenAI from "openai";

const client = new OpenAI();
const tools = [{ type: "function", name: "count", parameters: { type: "object" } }];
const input = [{ role: "user", content: "Keep counting. ".repeat(2000) }];
for (;;) {
  let response;
  for await (const event of await client.responses.create({ model: "gpt-5", input, tools, stream: true })) {
    response = event.response ?? response;
  }
  const [item] = response.output;
  if (item.type !== "function_call") {
    console.log(item.content[0].text);
    break;
  }
  input.push(item, { type: "function_call_output", call_id: item.call_id, output: "ok" });
}
