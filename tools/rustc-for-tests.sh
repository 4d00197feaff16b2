#!/bin/sh
# Cargo compiles each library again for its unit tests. Optimizing that copy would take far longer than the tests do
# without it. No profile can say so without also compiling anew the libraries that the copy links to.
case " $* " in
*/src/lib.rs\ *\ --test\ *) exec "$@" -C opt-level=0 -C debug-assertions=off ;;
*) exec "$@" ;;
esac
