import { buffer } from "node:stream/consumers";
import { Client } from "./client.js";

const USAGE = `usage: node cli.js BOOTNODE_ENR put < FILE    prints the key
       node cli.js BOOTNODE_ENR get KEY > FILE`;

async function put(client) {
  const { key } = await client.put(await buffer(process.stdin));
  console.log(`0x${key.toString("hex")}`);
}

async function get(client, key) {
  if (!/^(0x)?[0-9a-f]{64}$/i.test(key)) throw new Error("a key is 64 hex digits");
  const value = await client.get(Buffer.from(key.slice(-64), "hex"));
  if (!value) throw new Error("not found");
  process.stdout.write(value);
}

const [bootnode, name, ...args] = process.argv.slice(2);
let client;
try {
  const command = new Map([["put", put], ["get", get]]).get(name);
  if (!command || args.length !== (command === get ? 1 : 0)) throw new Error(USAGE);
  client = await Client.start(bootnode);
  await command(client, ...args);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  await client?.stop();
}
