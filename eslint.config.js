import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

export default defineConfig(
  {
    ignores: [
      "**/dist",
      "target",
      "sdk-wasm/js/wasm",
      "tests/packaging/types",
      "aggregator/server/dashboard/openapi.d.ts",
    ],
  },
  js.configs.recommended,
  { files: ["**/*.{js,mjs}"], languageOptions: { globals: globals.node } },
  // Tests hand functions to the browser.
  {
    files: ["tests/**", "aggregator/{starter,server/dashboard}/**"],
    languageOptions: { globals: globals.browser },
  },
  {
    files: ["**/*.ts"],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
  },
);
