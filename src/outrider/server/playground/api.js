// The same API as any other client's, with each step's tree added.

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const { error } = await response.json();
  throw Object.assign(new Error(error.message), { status: response.status });
}

export async function model(key) {
  return (await (await call("v1/models", key)).json()).data[0];
}

export async function* steps(fields, key, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_steps: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server hung up before the answer ended.");
    const events = (held + value).split("\n\n");
    held = events.pop();
    for (const event of events.filter((each) => each.includes("data: "))) {
      const data = event.slice(event.indexOf("data: ") + "data: ".length);
      if (data === "[DONE]") return;
      const { error, step } = JSON.parse(data);
      if (error) throw new Error(error.message);
      if (step) yield step;
    }
  }
}
