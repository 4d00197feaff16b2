#![no_main]

use covey_decoders::CSV;

libfuzzer_sys::fuzz_target!(init: CSV.sow(), |input: &[u8]| {
    (CSV.run)(input);
});
