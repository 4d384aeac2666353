"""TensorFlow's own formats and ops: tf.data snapshots, ParseExample and RandomShuffle."""
