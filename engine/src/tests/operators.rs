//! Every operator against the ONNX project's own cases.

use pollster::block_on;
use prost::Message;

use super::machine::{machines, start};
use super::onnx_cases::cases;
use crate::cache::Key;
use crate::device::Device;
use crate::error::Result;
use crate::lower::{self, Mode, Source};
use crate::onnx::proto;
use crate::onnx::tensor::{Data, Known};
use crate::step::Job;
use crate::{Parameter, plan};

fn numbers(known: &Known) -> Vec<f32> {
    match &known.data {
        Data::Floats(values) => values.to_vec(),
        Data::Ints(values) => values.iter().map(|&value| value as f32).collect(),
    }
}

/// Makes the case's inputs shared buffers, so that kernels compute it, and gives their values.
pub fn with_buffers(model: &proto::Model) -> Result<(Source, Vec<Vec<f32>>)> {
    let (mut source, mut buffers) = (with_constants(model), Vec::new());
    for proto::ValueInfo { name, .. } in &model.graph.input {
        let graph = &mut source.model.graph;
        let at = graph.initializer.iter().position(|tensor| tensor.name == *name).unwrap();
        let tensor = graph.initializer.remove(at);
        let known = Known::read(&tensor)?;
        let to = proto::Attribute {
            name: "to".into(),
            i: Some(tensor.data_type.into()),
            ..Default::default()
        };
        let given = format!("given {name}");
        let (input, output) = (vec![given.clone()], vec![name.clone()]);
        graph.node.insert(
            0,
            proto::Node {
                op_type: "Cast".into(),
                input,
                output,
                attribute: vec![to],
                ..Default::default()
            },
        );
        buffers.push(numbers(&known));
        let range = 0..known.len();
        source.parameters.push(Parameter {
            name: given,
            shape: known.shape,
            range,
            statistic: false,
            local: false,
            table: false,
        });
    }
    Ok((source, buffers))
}

/// Leaves the inputs constants, so that the case is folded.
pub fn with_constants(model: &proto::Model) -> Source {
    Source { model: model.clone(), inputs: Vec::new(), parameters: Vec::new(), frozen: Vec::new() }
}

/// Gives what is wrong. `runs` keeps each plan's key apart from those in the device's cache.
fn check(
    source: &Source,
    buffers: &[Vec<f32>],
    device: &mut Device,
    runs: &mut usize,
) -> Result<Option<String>> {
    let forward = lower::forward(source, Mode { rows: 1, baked: None, training: None })?;
    device.reset(0, &buffers.iter().map(Vec::len).collect::<Vec<_>>())?;
    for (index, values) in buffers.iter().enumerate() {
        device.write(index, values)?;
    }
    let graph = &source.model.graph;
    for (port, &(id, _)) in graph.output.iter().zip(&forward.outputs) {
        let name = format!("expected {}", port.name);
        let expected = Known::read(graph.initializer.iter().find(|one| one.name == name).unwrap())?;
        if forward.tape.shape(id) != expected.shape {
            return Ok(Some(format!("{name} has shape {:?}", forward.tape.shape(id))));
        }
        *runs += 1;
        let plan = plan::compile(&forward.tape, &[id], &[], &[])?;
        let mut run =
            start(device, Key { job: Job::Predict { output: *runs }, rows: 1 }, &plan, Vec::new());
        block_on(run.step(&[0]))?;
        let actual = block_on(run.result(1, expected.len()))?;
        for (at, (a, e)) in actual.into_iter().zip(numbers(&expected)).enumerate() {
            // Some cases give their values to four places.
            let is_close = e.is_finite() && (a - e).abs() <= 5e-5 + 1e-4 * e.abs();
            if !(a == e || is_close || (a.is_nan() && e.is_nan())) {
                return Ok(Some(format!("{name}[{at}] is {a}, not {e}")));
            }
        }
    }
    Ok(None)
}

#[test]
#[ignore = "left to `npm run test:full`, which installs ONNX's cases"]
fn the_onnx_cases_pass_as_kernels_and_when_folded() {
    let (mut faults, mut runs) = (Vec::new(), 0);
    let mut machines = machines(&[]);
    for case in cases() {
        let (source, buffers) = with_buffers(&case).unwrap();
        let folded = check(&with_constants(&case), &[], &mut machines[0].1, &mut runs);
        let mut results = vec![("folded", folded)];
        for (name, device) in &mut machines {
            results.push((name, check(&source, &buffers, device, &mut runs)));
        }
        if let Some((how, fault)) = results.iter().find(|(_, result)| *result != Ok(None)) {
            faults.push(format!("{}, {how}: {fault:?}", case.graph.name));
        }
    }
    assert!(faults.is_empty() && runs > 1000, "{runs} runs:\n{}", faults.join("\n"));
}

#[test]
#[ignore = "left to `npm run test:full`, which installs ONNX's cases"]
fn erfc_is_the_c_library_s() {
    let mut case = cases().into_iter().find(|case| case.graph.name == "test_erf").unwrap();
    case.graph.node[0].op_type = "Erfc".into();
    let x = numbers(&Known::read(&case.graph.initializer[0]).unwrap());
    case.graph.initializer[1].raw_data =
        x.iter().flat_map(|&x| libm::erfcf(x).to_le_bytes()).collect();
    let ((source, buffers), mut runs) = (with_buffers(&case).unwrap(), 0);
    for (name, mut device) in machines(&[]) {
        assert_eq!(check(&source, &buffers, &mut device, &mut runs), Ok(None), "{name}");
    }
}

#[test]
#[ignore = "left to `npm run test:full`, which installs ONNX's cases"]
fn every_operator_has_a_case_and_is_in_the_manual() {
    // ONNX's cases for these give or take a sequence. The "decoder" fixture has both.
    let decoder =
        proto::Model::decode(&include_bytes!("../../tests/fixtures/decoder.onnx")[..]).unwrap();
    let sequences = decoder.graph.node.into_iter().filter(|node| node.op_type.contains("Sequence"));
    let nodes: Vec<proto::Node> =
        cases().into_iter().flat_map(|case| case.graph.node).chain(sequences).collect();
    let manual = include_str!("../../../docs/operators.md");
    for name in lower::operators() {
        // `Erfc` is not ONNX's, and has a test of its own.
        let has_case = name == "Erfc" || nodes.iter().any(|node| node.op_type == name);
        assert!(has_case, "no case uses {name}");
        assert!(manual.contains(&format!("`{name}`")), "docs/operators.md leaves out {name}");
    }
}
