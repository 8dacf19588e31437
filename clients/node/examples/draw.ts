// npm install && node dist/examples/draw.js [HOST:PORT]
import { writeFile } from "node:fs/promises";

import { Client, EngineOutcome, WarmkilnError } from "../src/index.js";

const kiln = new Client(process.argv[2], { token: process.env.WARMKILN_SERVER_TOKEN });
try {
  const { images, engines } = await kiln.generate(
    { prompt: "a red circle", seed: 1n },
    {
      timeoutMs: 600_000,
      onEvent: (event) => {
        if (event.case === "step") console.log(`step ${event.value.step} of ${event.value.total}`);
      },
    },
  );
  await writeFile("circle.png", images[0].data);
  for (const use of engines) console.log(use.component, use.backend, EngineOutcome[use.outcome]);
} catch (error) {
  if (!(error instanceof WarmkilnError)) throw error;
  console.error(`${error.code}: ${error.message}`);
  process.exitCode = 1;
} finally {
  kiln.close();
}
