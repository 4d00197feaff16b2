/** Lets a benchmark use the tests' helpers, which clean up through a test's `after`. */

export async function withScope(work) {
  const cleanups = [];
  try {
    return await work({ after: (cleanup) => cleanups.unshift(cleanup) });
  } finally {
    for (const cleanup of cleanups) await cleanup();
  }
}
