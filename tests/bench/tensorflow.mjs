/** The benchmark's models in TensorFlow.js. Each gives a function that trains one epoch. */

function loadScript(name, file) {
  return new Promise((onload, onerror) => {
    const src = `/node_modules/@tensorflow/${name}/dist/${file}.min.js`;
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
}

export async function loadTensorflow(backend) {
  await loadScript("tfjs", "tf");
  if (["wasm", "webgpu"].includes(backend))
    await loadScript(`tfjs-backend-${backend}`, `tf-backend-${backend}`);
  const { tf } = globalThis;
  tf.wasm?.setWasmPaths("/node_modules/@tensorflow/tfjs-backend-wasm/dist/");
  // It refuses software WebGL unless told otherwise.
  tf.env().set("SOFTWARE_WEBGL_ENABLED", true);
  if (!(await tf.setBackend(backend))) throw new Error(`TensorFlow.js has no ${backend} back end here`);
  return tf;
}

function classifier(shape, makeLayers) {
  return (tf, data, { rows, batchSize, rate }) => {
    const layers = [tf.layers.inputLayer({ inputShape: shape }), ...makeLayers(tf.layers)];
    const model = tf.sequential({
      layers: [...layers, tf.layers.dense({ units: 10, activation: "softmax" })],
    });
    model.compile({ optimizer: tf.train.sgd(rate), loss: "categoricalCrossentropy" });
    const [x, y] = [
      tf.tensor(data.x, [rows, ...shape]),
      tf.oneHot(tf.tensor1d(data.y, "int32"), 10).toFloat(),
    ];
    // By default it pauses for animation frames, which would count against it.
    return async () =>
      (await model.fit(x, y, { batchSize, yieldEvery: "never", verbose: 0 })).history.loss[0];
  };
}

/** As examples/transformer/export.py. The layers API has no attention, so it is written in operations. */
function transformer(tf, data, { rows, batchSize, rate }) {
  const [vocabulary, tokens, width, heads] = [256, 32, 64, 4];
  const weight = (...shape) => tf.variable(tf.randomNormal(shape, 0, 0.05));
  const linear = (from, to) => {
    const [w, b] = [weight(from, to), weight(to)];
    return (x) => tf.matMul(x, w).add(b);
  };
  const norm = () => {
    const [gain, bias] = [tf.variable(tf.ones([width])), weight(width)];
    return (x) => {
      const centred = x.sub(x.mean(1, true));
      return centred.mul(centred.square().mean(1, true).add(1e-5).rsqrt()).mul(gain).add(bias);
    };
  };
  const future = tf.tensor2d(
    Array.from({ length: tokens ** 2 }, (_, i) => (i % tokens > i / tokens ? -1e9 : 0)),
    [tokens, tokens],
  );
  const block = () => {
    const [before, between] = [norm(), norm()];
    const [mix, project, widen, narrow] = [
      linear(width, 3 * width),
      linear(width, width),
      linear(width, 4 * width),
      linear(4 * width, width),
    ];
    return (x) => {
      const byHead = (part) => part.reshape([-1, tokens, heads, width / heads]).transpose([0, 2, 1, 3]);
      const [q, k, v] = tf.split(mix(before(x)), 3, 1).map(byHead);
      const attention = tf
        .matMul(q, k, false, true)
        .div(Math.sqrt(width / heads))
        .add(future)
        .softmax();
      const mixed = x.add(project(tf.matMul(attention, v).transpose([0, 2, 1, 3]).reshape([-1, width])));
      const wide = widen(between(mixed));
      return mixed.add(narrow(wide.mul(wide.div(Math.SQRT2).erf().add(1)).mul(0.5)));
    };
  };
  const [words, places] = [weight(vocabulary, width), weight(tokens, width)];
  const layers = [block(), block(), norm(), linear(width, vocabulary)];
  // The wasm back end has no gradient for gather, so the embedding is a product with one-hot rows.
  const [x, y] = [data.x, data.y].map((ids) => tf.oneHot(tf.tensor1d(ids, "int32"), vocabulary).toFloat());
  const optimizer = tf.train.sgd(rate);

  const step = (row) => () => {
    const batch = (all) => all.slice(row * tokens, batchSize * tokens);
    const embedded = tf.matMul(batch(x), words).reshape([-1, tokens, width]).add(places).reshape([-1, width]);
    return tf.losses.softmaxCrossEntropy(
      batch(y),
      layers.reduce((value, layer) => layer(value), embedded),
    );
  };
  return async () => {
    let loss;
    for (let row = 0; row < rows; row += batchSize) {
      loss?.dispose();
      loss = optimizer.minimize(step(row), true);
    }
    return (await loss.data())[0];
  };
}

export const MODELS = {
  "2NN": classifier([784], ({ dense }) => [200, 200].map((units) => dense({ units, activation: "relu" }))),
  CNN: classifier([28, 28, 1], ({ conv2d, maxPooling2d, flatten, dense }) => [
    ...[32, 64].flatMap((filters) => [
      conv2d({ filters, kernelSize: 5, padding: "same", activation: "relu" }),
      maxPooling2d({ poolSize: 2 }),
    ]),
    flatten(),
    dense({ units: 512, activation: "relu" }),
  ]),
  transformer,
};
