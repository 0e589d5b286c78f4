// The SSZ types of docs/protocol.md for storing and retrieving samples.

import { createHash } from "node:crypto";
import {
  BitListType,
  ByteListType,
  ByteVectorType,
  ContainerType,
  ListBasicType,
  ListCompositeType,
  UintNumberType,
  UnionType,
} from "@chainsafe/ssz";

export const PROTOCOL = "stw";
export const VERSION = 1;
export const CONTENT = 0;
export const MAX_VALUE = 1_048_576;
export const PUSH_CHUNK = 1159;
export const MAX_PARTS = 919;
export const NO_HINTS = { scope: 255, neighbours: 0, known: [] };

export const Style = { full: 0, series: 1, enrs: 2 };
export const Verdict = { stored: 0, notResponders: 1 };
export const REASONS = [
  "invalid",
  "full",
  "unknown kind",
  "too large",
  "unknown exchange",
  "unsupported",
  "unproven",
  "denied",
];

/** A union whose values are `{ type, value }`, `type` being the name of the member. */
function union(members) {
  const names = Object.keys(members);
  const ssz = new UnionType(Object.values(members));
  const toNamed = ({ selector, value }) => ({ type: names[selector], value });
  return {
    ssz,
    toNamed,
    encode: (type, value) => ssz.serialize({ selector: names.indexOf(type), value }),
    decode: (bytes) => toNamed(ssz.deserialize(bytes)),
  };
}

const container = (fields) => new ContainerType(fields);
const [uint8, uint16, uint32] = [1, 2, 4].map((bytes) => new UintNumberType(bytes));
const Record = new ByteListType(300);
const Bits = new BitListType(16384);
const keys = new ListCompositeType(new ByteVectorType(32), 16384);
const values = new ListCompositeType(new ByteListType(MAX_VALUE), 256);
const hints = container({ scope: uint8, neighbours: uint8, known: new ListBasicType(uint32, 64) });
const Part = container({ index: uint16, total: uint16, chunk: new ByteListType(1168) });
const Store = container({ first: uint16, lease: uint32, wanted: Bits, held: Bits });
const closer = container({
  depth: uint8,
  familiar: uint8,
  complete: uint8,
  records: new ListCompositeType(Record, 256),
});

export const Frame = union({
  push: container({ id: uint32, index: uint16, total: uint16, chunk: new ByteListType(PUSH_CHUNK) }),
  pull: container({ id: uint32, index: uint16 }),
});

export const Refusal = union({ version: uint8, busy: uint32, reason: uint8 });

export const Reply = union({
  refused: Refusal.ssz,
  received: uint16,
  slice: Part,
  series: Part,
  stream: uint32,
});

export const Request = union({
  keys: container({ kind: uint8, style: uint8, among: uint16, lease: uint32, hints, keys }),
  samples: container({ kind: uint8, among: uint16, lease: uint32, hints, values }),
  get: container({ among: uint16, limit: uint32, hints, keys }),
});

export const Answer = union({
  closerNodes: closer,
  directions: container({ store: Store, closer }),
  ack: container({ lease: uint32, verdicts: new ListBasicType(uint8, 256), closer }),
  found: container({ held: Bits, values, closer }),
});

/** The body of the TALK_REQ that carries a frame. */
export const encodeFrameBody = (type, value) => Buffer.from([VERSION, ...Frame.encode(type, value)]);

/** The key of a content sample. */
export const computeContentKey = (value) => createHash("sha256").update(Uint8Array.of(CONTENT)).update(value).digest();

/** The `strew` entry of an ENR, or undefined if the node is not a participant. */
export function parseEntry(enr) {
  const raw = enr.kvs.get("strew");
  if (!(raw instanceof Uint8Array) || raw.length < 7) return undefined;
  const bytes = Buffer.from(raw);
  return { version: bytes[0], network: bytes.readUInt32LE(1), rate: bytes.readUInt16LE(5) };
}
