// A Kafka Streams application that writes the nearest of some fixed centers for each event. The job
// "events" scores the event's own fields. The job "entities" keeps six aggregates for each customer
// and scores those; it does not rescore silent customers. Each customer's events must be in one
// partition, so that it needs no repartition topic.
//
// Arguments: ADDRESS TOPIC STATE_DIRECTORY COMMIT_INTERVAL_MS JOB CENTERS_JSON

import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONReader;
import com.alibaba.fastjson2.JSONWriter;
import com.alibaba.fastjson2.util.Fnv;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.processor.api.RecordMetadata;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

static final String STORE_NAME = "customers";
static final int MAX_PARTITION_CUSTOMERS = 1_000_000; // the store would evict beyond this

void main(String[] args) {
  String address = args[0], topic = args[1];
  double[][] centers = JSON.parseObject(args[5], double[][].class);
  var properties = new Properties();
  properties.put("bootstrap.servers", address);
  properties.put("application.id", topic);
  properties.put("state.dir", args[2]);
  properties.put("commit.interval.ms", args[3]);
  properties.put("default.key.serde", Serdes.ByteArraySerde.class);
  properties.put("default.value.serde", Serdes.ByteArraySerde.class);
  properties.put("consumer.max.poll.records", 10_000);
  properties.put("consumer.check.crcs", false);
  properties.put("producer.batch.size", 1 << 18);
  properties.put("producer.linger.ms", 100);

  var topology = new Topology().addSource("events", topic);
  if (args[4].equals("entities")) {
    // This in-memory store is a hash table, whereas inMemoryKeyValueStore is a tree. A record cache
    // in front of it, large enough for every customer, lowers the throughput by a third or more.
    var supplier = Stores.lruMap(STORE_NAME, MAX_PARTITION_CUSTOMERS);
    var store = Stores.keyValueStoreBuilder(supplier, Serdes.String(), Serdes.ByteArray());
    topology.addProcessor("score", () -> new CustomerProcessor(centers), "events");
    topology.addStateStore(store, "score");
  } else {
    topology.addProcessor("score", () -> new EventProcessor(centers), "events");
  }
  new KafkaStreams(topology.addSink("results", topic + ".out", "score"), properties).start();
}

/** Turns a message with one event, or with an array of them, into a message with the results. */
abstract static class ScoringProcessor extends ContextualProcessor<byte[], byte[], byte[], byte[]> {
  static final long CUSTOMER_FIELD = Fnv.hashCode64("customer");
  static final double OUTLIER_DISTANCE = 3;

  final double[][] centers;
  final double[] features;

  ScoringProcessor(double[][] centers) {
    this.centers = centers;
    features = new double[centers[0].length];
  }

  /** Reads one event, sets `features`, and returns the customer. */
  abstract String readFeatures(JSONReader reader);

  @Override
  public void process(Record<byte[], byte[]> record) {
    var position = context().recordMetadata().orElseThrow();
    try (var reader = JSONReader.of(record.value());
        var writer = JSONWriter.ofUTF8()) {
      if (reader.nextIfArrayStart()) {
        writer.startArray();
        for (int row = 0; !reader.nextIfArrayEnd(); row++) {
          if (row > 0) writer.writeComma();
          writeResult(writer, readFeatures(reader), position, row);
        }
        writer.endArray();
      } else {
        writeResult(writer, readFeatures(reader), position, 0);
      }
      context().forward(record.withValue(writer.getBytes()));
    }
  }

  void writeResult(JSONWriter writer, String customer, RecordMetadata position, int row) {
    int nearest = 0;
    double minSquaredDistance = Double.POSITIVE_INFINITY;
    for (int cluster = 0; cluster < centers.length; cluster++) {
      double squaredDistance = 0;
      for (int column = 0; column < features.length; column++) {
        double difference = features[column] - centers[cluster][column];
        squaredDistance += difference * difference;
      }
      if (squaredDistance < minSquaredDistance) {
        nearest = cluster;
        minSquaredDistance = squaredDistance;
      }
    }
    double distance = Math.sqrt(minSquaredDistance);
    writer.writeRaw("{\"id\":");
    writer.writeString(customer);
    writer.writeRaw(",\"cluster\":");
    writer.writeInt32(nearest);
    writer.writeRaw(",\"generation\":0,\"distance\":");
    writer.writeFloat((float) distance);
    writer.writeRaw(",\"score\":");
    writer.writeFloat((float) (distance / OUTLIER_DISTANCE));
    writer.writeRaw(",\"outlier\":");
    writer.writeBool(distance > OUTLIER_DISTANCE);
    writer.writeRaw(",\"partition\":");
    writer.writeInt32(position.partition());
    writer.writeRaw(",\"offset\":");
    writer.writeInt64(position.offset());
    writer.writeRaw(",\"row\":");
    writer.writeInt32(row);
    writer.writeRaw('}');
  }
}

/** Scores the fields x0, x1 and so on. */
static final class EventProcessor extends ScoringProcessor {
  final long[] featureFields;

  EventProcessor(double[][] centers) {
    super(centers);
    featureFields = new long[features.length];
    Arrays.setAll(featureFields, column -> Fnv.hashCode64("x" + column));
  }

  @Override
  String readFeatures(JSONReader reader) {
    String customer = null;
    reader.nextIfObjectStart();
    while (!reader.nextIfObjectEnd()) {
      long field = reader.readFieldNameHashCode();
      int column = 0;
      while (column < features.length && featureFields[column] != field) column++;
      if (column < features.length) features[column] = reader.readDoubleValue();
      else if (field == CUSTOMER_FIELD) customer = reader.readString();
      else reader.skipValue();
    }
    return customer;
  }
}

/** Scores the aggregates of the event's customer. */
static final class CustomerProcessor extends ScoringProcessor {
  static final long TIME_FIELD = Fnv.hashCode64("time");
  static final long AMOUNT_FIELD = Fnv.hashCode64("amount");
  static final long QUANTITY_FIELD = Fnv.hashCode64("quantity");
  static final double SECONDS_PER_DAY = 86_400;

  KeyValueStore<String, byte[]> store;

  CustomerProcessor(double[][] centers) {
    super(centers);
  }

  @Override
  public void init(ProcessorContext<byte[], byte[]> context) {
    super.init(context);
    store = context.getStateStore(STORE_NAME);
  }

  @Override
  String readFeatures(JSONReader reader) {
    String customer = null;
    double time = 0, amount = 0, quantity = 0;
    reader.nextIfObjectStart();
    while (!reader.nextIfObjectEnd()) {
      long field = reader.readFieldNameHashCode();
      if (field == CUSTOMER_FIELD) customer = reader.readString();
      else if (field == TIME_FIELD) time = reader.readInt64Value();
      else if (field == AMOUNT_FIELD) amount = reader.readDoubleValue();
      else if (field == QUANTITY_FIELD) quantity = reader.readDoubleValue();
      else reader.skipValue();
    }
    updateFeatures(customer, time, amount, quantity);
    return customer;
  }

  /** Adds an event to the stored state of `customer`, and sets `features` from that state. */
  void updateFeatures(String customer, double time, double amount, double quantity) {
    double firstTime = time, lastTime = time, count = 1, maxAmount = amount;
    double amountSum = amount, quantitySum = quantity;
    if (store.get(customer) instanceof byte[] stored) {
      var state = ByteBuffer.wrap(stored);
      firstTime = Math.min(firstTime, state.getDouble());
      lastTime = Math.max(lastTime, state.getDouble());
      count += state.getDouble();
      amountSum += state.getDouble();
      quantitySum += state.getDouble();
      maxAmount = Math.max(maxAmount, state.getDouble());
    }
    var state = ByteBuffer.allocate(6 * Double.BYTES).putDouble(firstTime).putDouble(lastTime);
    state.putDouble(count).putDouble(amountSum).putDouble(quantitySum).putDouble(maxAmount);
    store.put(customer, state.array());
    features[0] = Math.max(time - lastTime, 0) / SECONDS_PER_DAY;
    features[1] = (lastTime - firstTime) / SECONDS_PER_DAY;
    features[2] = Math.log1p(count);
    features[3] = Math.log1p(amountSum);
    features[4] = quantitySum / count;
    features[5] = Math.log1p(maxAmount);
  }
}
