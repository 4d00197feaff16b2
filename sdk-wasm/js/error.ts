/** The SDK's one kind of error. */

/** Why a call failed. docs/errors.md has each code's cause and cure. Later releases may add codes. */
export type ErrorCode =
  | "invalid-options"
  | "invalid-data"
  | "invalid-model"
  | "unsupported-operator"
  | "backend-unavailable"
  | "device-lost"
  | "diverged"
  | "callback"
  | "aborted"
  | "closed"
  | "busy"
  | "policy"
  | "network"
  | "protocol"
  | "storage"
  | "storage-full"
  | "storage-format"
  | "load"
  | "crypto"
  | "internal"
  | "unknown-task"
  | "unknown-version"
  | "schema-mismatch"
  | "no-evaluation"
  | "no-model"
  | "no-statistics"
  | "unauthorized"
  | "forbidden-origin"
  | "unsupported-protocol"
  | "malformed"
  | "too-large"
  | "not-found"
  | "conflict"
  | "out-of-order";

/** Leaves out the middle of a very long message, which may quote whatever the caller passed. */
function abridged(message: string): string {
  return message?.length > 2000 ? `${message.slice(0, 400)}…${message.slice(-400)}` : message;
}

/** Every failure of the SDK. Its `message` names the cause. */
export class CoveyError extends Error {
  /** Tells it from other errors where `instanceof` cannot. */
  override readonly name = "CoveyError";
  /** Stable between releases. */
  readonly code: ErrorCode;

  /** A `data`, `token` or `mayTrain` function may throw one, with any code, which then is the call's error. */
  constructor(code: ErrorCode | (string & {}), message: string, options?: { cause?: unknown }) {
    super(abridged(message), options);
    this.code = code as ErrorCode;
  }
}

export function invalidData(message: string): CoveyError {
  return new CoveyError("invalid-data", message);
}

export function describe(error: unknown): string {
  try {
    return error instanceof Error ? error.message : String(error);
  } catch {
    return "an object that has no text";
  }
}
