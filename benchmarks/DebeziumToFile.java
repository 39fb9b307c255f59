import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.IOException;
import java.io.Reader;
import java.io.UncheckedIOException;
import java.io.Writer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;

/**
 * Writes each of Debezium's messages to a file as key, tab, value, and ends after a given number of them.
 * After each batch it prints the count so far, its clock and its CPU time, the last two in nanoseconds.
 *
 * <p>Arguments: a properties file, the output file, and the number.
 */
public class DebeziumToFile {
    static long count;

    public static void main(String[] arguments) throws Exception {
        Properties properties = new Properties();
        try (Reader reader = Files.newBufferedReader(Path.of(arguments[0]))) {
            properties.load(reader);
        }
        Writer output = Files.newBufferedWriter(Path.of(arguments[1]));
        long wanted = Long.parseLong(arguments[2]);
        DebeziumEngine.create(Json.class).using(properties).notifying((events, committer) -> {
            try {
                for (ChangeEvent<String, String> event : events) {
                    output.append(event.key()).append('\t').append(event.value()).append('\n');
                    committer.markProcessed(event);
                }
                output.flush();
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            committer.markBatchFinished();
            count += events.size();
            long cpu = ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
            System.out.println(count + " " + System.nanoTime() + " " + cpu);
            if (count >= wanted) {
                Runtime.getRuntime().halt(0);
            }
        }).using((success, message, error) -> {
            System.err.println(message);
            Runtime.getRuntime().halt(1);
        }).build().run();
    }
}
