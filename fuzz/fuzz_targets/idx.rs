#![no_main]

use covey_decoders::IDX;

libfuzzer_sys::fuzz_target!(init: IDX.sow(), |input: &[u8]| {
    (IDX.run)(input);
});
