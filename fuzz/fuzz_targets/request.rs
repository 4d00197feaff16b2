#![no_main]

use covey_decoders::REQUEST;

libfuzzer_sys::fuzz_target!(init: REQUEST.sow(), |input: &[u8]| {
    (REQUEST.run)(input);
});
