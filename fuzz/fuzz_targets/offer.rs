#![no_main]

use covey_decoders::OFFER;

libfuzzer_sys::fuzz_target!(init: OFFER.sow(), |input: &[u8]| {
    (OFFER.run)(input);
});
