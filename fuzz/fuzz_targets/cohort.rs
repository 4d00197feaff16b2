#![no_main]

use covey_decoders::COHORT;

libfuzzer_sys::fuzz_target!(init: COHORT.sow(), |input: &[u8]| {
    (COHORT.run)(input);
});
