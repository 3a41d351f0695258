FROM remote-sim
COPY --chown=10001:10001 boiler.py .
CMD ["boiler:Boiler"]
