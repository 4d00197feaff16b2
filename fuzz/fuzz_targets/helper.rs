#![no_main]

use covey_decoders::HELPER;

libfuzzer_sys::fuzz_target!(init: HELPER.sow(), |input: &[u8]| {
    (HELPER.run)(input);
});
