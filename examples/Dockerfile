FROM remote-sim
COPY boiler.py .
CMD ["boiler:Boiler"]
