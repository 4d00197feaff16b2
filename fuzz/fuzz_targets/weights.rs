#![no_main]

use covey_decoders::WEIGHTS;

libfuzzer_sys::fuzz_target!(init: WEIGHTS.sow(), |input: &[u8]| {
    (WEIGHTS.run)(input);
});
