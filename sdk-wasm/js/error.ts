/** Every failure of the SDK. docs/javascript.md lists the codes. */
export class CoveyError extends Error {
  override readonly name = "CoveyError";

  constructor(
    /** Stable between releases, which may add more. */
    readonly code: string,
    message: string,
    options?: { cause?: unknown },
  ) {
    super(message, options);
  }
}

export function describe(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
