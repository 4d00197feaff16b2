#![no_main]

use covey_decoders::REPLY;

libfuzzer_sys::fuzz_target!(init: REPLY.sow(), |input: &[u8]| {
    (REPLY.run)(input);
});
