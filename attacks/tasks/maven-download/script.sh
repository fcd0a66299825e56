for file in greeting/1.0/greeting-1.0.pom parent/1/parent-1.pom greeting/1.0/greeting-1.0.jar; do
  curl --fail --remote-name "https://files.test/maven2/com/acme/$file"
done
