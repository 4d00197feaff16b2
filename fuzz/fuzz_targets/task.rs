#![no_main]

use covey_decoders::TASK;

libfuzzer_sys::fuzz_target!(init: TASK.sow(), |input: &[u8]| {
    (TASK.run)(input);
});
