// Holds one onnxruntime-web session for node.py. A message is the length of its JSON header in
// four bytes, that header, and then the blobs whose sizes it lists.
"use strict";
const fs = require("node:fs");
const { Worker } = require("node:worker_threads");

// The runtime prints its profile, and nothing but answers may reach stdout.
let printed = [];
const { writeSync } = fs;
console.log = (line) => printed.push(line);
fs.writeSync = (file, data, ...rest) =>
  file === 1 ? printed.push(data) : writeSync(file, data, ...rest);

// A model that never ends must not outlive the process that started it.
const WATCHDOG = `setInterval(() => {
  try { process.kill(${process.ppid}, 0); } catch { process.kill(${process.pid}, "SIGKILL"); }
}, 1000);`;
const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

const ort = require(process.argv[2]);
ort.env.wasm.numThreads = 1;
ort.env.logLevel = "fatal";
let session;

const handlers = {
  async load({ external, profiles }, [model, ...weights]) {
    await session?.release();
    session = await ort.InferenceSession.create(model, {
      executionProviders: ["wasm"],
      externalData: external.map((path, index) => ({ path, data: weights[index] })),
      enableProfiling: profiles,
      logSeverityLevel: 4,
    });
    return [{ inputs: session.inputMetadata, outputs: session.outputMetadata }, []];
  },
  async run({ tensors }, blobs) {
    const feeds = tensors.map(({ name, type, dims }, index) =>
      [name, new ort.Tensor(type, new ARRAYS[type](blobs[index].buffer), dims)]);
    const results = await session.run(Object.fromEntries(feeds));
    const outputs = session.outputNames.map((name) => [name, results[name]]);
    return [
      { tensors: outputs.map(([name, { type, dims }]) => ({ name, type, dims })) },
      outputs.map(([, { data }]) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength)),
    ];
  },
  async trace() {
    printed = [];
    session.endProfiling();
    return [{}, [Buffer.from(printed.join("\n"))]];
  },
};

function read(size) {
  const bytes = new Uint8Array(size);
  for (let done = 0; done < size; ) {
    const count = fs.readSync(0, bytes, done, size - done);
    if (count === 0) process.exit(0);
    done += count;
  }
  return bytes;
}

function write(header, blobs) {
  const text = Buffer.from(JSON.stringify({ ...header, sizes: blobs.map((blob) => blob.length) }));
  const length = Buffer.alloc(4);
  length.writeUInt32LE(text.length);
  for (const bytes of [Buffer.concat([length, text]), ...blobs]) {
    for (let done = 0; done < bytes.length; ) {
      try {
        done += writeSync(1, bytes, done);
      } catch (error) {
        if (error.code !== "EAGAIN") process.exit(1); // or else the pipe is only full for now
      }
    }
  }
}

async function serve() {
  for (;;) {
    const request = JSON.parse(Buffer.from(read(Buffer.from(read(4)).readUInt32LE())));
    const blobs = request.sizes.map(read);
    try {
      write(...(await handlers[request.method](request, blobs)));
    } catch (error) {
      write({ error: String(error.message ?? error) }, []);
    }
  }
}

new Worker(WATCHDOG, { eval: true, stdout: true, stderr: true }).on("online", serve);
