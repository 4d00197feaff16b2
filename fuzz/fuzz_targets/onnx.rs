#![no_main]

use covey_decoders::ONNX;

libfuzzer_sys::fuzz_target!(init: ONNX.sow(), |input: &[u8]| {
    (ONNX.run)(input);
});
